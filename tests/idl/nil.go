// Joins a ps, and makes the calls whose struct arguments may be left out.
package main

import (
	"context"
	"fmt"
	"os"
	"store"

	"github.com/apache/thrift/lib/go/thrift"
)

func main() {
	transport := thrift.NewTFramedTransportConf(thrift.NewTSocketConf(os.Args[1], nil), nil)
	if err := transport.Open(); err != nil {
		panic(err)
	}
	protocol := thrift.NewTMultiplexedProtocol(thrift.NewTBinaryProtocolConf(transport, nil), "Store")
	client, background := store.NewStoreClient(thrift.NewTStandardClient(protocol, protocol)), context.Background()
	joined := client.Join(background, "go", "", "")
	state, heard := client.Heartbeat(background, "go", nil, nil)
	fmt.Println(joined, state, heard, client.Leave(background, "go", nil, nil))
}

#!/usr/bin/env perl
# Moves three weights to 1, 2 and 3 from Perl, with a client from the Apache Thrift compiler.
#
#   apt install thrift-compiler libthrift-perl libbit-vector-perl libclass-accessor-perl
#   thrift --gen perl idl/store.thrift
#   ps-daemon --cluster-spec 127.0.0.1:9090 --model none --learning-rate 0.5 &
#   perl -I gen-perl examples/client.pl 127.0.0.1 9090

use strict;
use warnings;

use Digest::SHA 'hmac_sha256';
use Thrift;
use Thrift::BinaryProtocol;
use Thrift::FramedTransport;
use Thrift::MultiplexedProtocol;
use Thrift::Socket;

use Store;

my $socket = Thrift::Socket->new(@ARGV);
$socket->setRecvTimeout(60_000);
my $transport = Thrift::FramedTransport->new($socket);
my $store = StoreClient->new(Thrift::MultiplexedProtocol->new(Thrift::BinaryProtocol->new($transport), 'Store'));

# Tensor 0 as one raw section in one piece.
sub blob {
    my $bytes = pack 'f<*', @_;
    return Blob->new({
        sections => [Section->new({tensor => 0, size => length $bytes})],
        piece    => Piece->new({total => length $bytes, chunks => [$bytes]}),
    });
}

sub values_of {
    return unpack 'f<*', join '', @{shift->blob->piece->chunks};
}

eval {
    $transport->open;
    if (length(my $challenge = $store->challenge)) {
        $store->authenticate(hmac_sha256($challenge, $ENV{PSSERVER_TOKEN} // ''));
    }
    $store->initialize([Tensor->new({name => 'w', shape => [3], dtype => 'float32'})], blob(0, 0, 0));

    my $session = join '', map { sprintf '%08x', rand 2**32 } 1 .. 4;
    $store->join($session, 'perl', '');
    my @w = values_of($store->download($session, Download->new));
    for my $sequence (1 .. 30) {
        my $upload = Upload->new({sequence => $sequence, blob => blob(map { $w[$_] - ($_ + 1) } 0 .. 2)});
        @w = values_of($store->exchange($session, $upload, Download->new)->weights);
    }
    $store->leave($session);
    printf "%.2f %.2f %.2f\n", @w;
    1;
} or die(ref $@ ? "$@->{message}\n" : $@);

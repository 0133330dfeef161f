ps: [node1:9090, "[::1]:9091"]
cn: [{IP: node2, Port: 9091}, node3]
token_file: token
tls_ca: ca.pem
job:
  data: photos
  batch-size: 128
  mode: bounded
  blocking: on

# Do new masks in each epoch help? This needs a corpus that is read many times. (Liu et al., 2019, table 1)
extends: bert-tiny
arms:
  dynamic: {}
  ten-masks: {objective: {copies: 10}}
  one-mask: {objective: {copies: 1}}
cross_tests:
  mlm: {name: mlm}
flops: 3e13

version: v2
lint:
  use: [BASIC, COMMENTS]
  ignore: [tokenloom_common]
breaking:
  use: [FILE]

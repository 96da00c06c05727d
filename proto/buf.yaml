version: v2
lint:
  use: [BASIC, COMMENTS]
  ignore: [tokenloom_common, tokenloom_router]
breaking:
  use: [FILE]

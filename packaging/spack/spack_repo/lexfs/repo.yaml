repo:
  namespace: lexfs
  api: v2.0

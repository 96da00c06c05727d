# A chat model, an embedder and a reranker behind one host name. Add image.repository, and name your own Gateway.

# The values outside `models` hold for all three.
secrets:
  apiKeys: callers
httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateway}]
  hostnames: [models.example.com]
networkPolicy:
  clients:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway}
resources:
  limits: {cpu: 2, memory: 2Gi}

models:
  # It takes every path that the others do not.
  chat:
    model: {id: HuggingFaceTB/SmolLM2-1.7B-Instruct}
    replicas: 2
    resources:
      limits: {cpu: 8, memory: 16Gi}
  embed:
    model: {id: sentence-transformers/all-MiniLM-L6-v2}
    httpRoute:
      matches:
        - path: {value: /v1/embeddings}
        - path: {value: /embed}
  rerank:
    model: {id: cross-encoder/ms-marco-MiniLM-L6-v2}
    httpRoute:
      matches:
        - path: {value: /v1/rerank}
        - path: {value: /v2/rerank}
        - path: {value: /rerank}

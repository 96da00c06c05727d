# Three replicas behind llm-d's endpoint picker, which knows what each has cached. Add image.repository, and name your
# own Gateway. docs/kubernetes.md has the picker's side.
model: {id: HuggingFaceTB/SmolLM2-1.7B-Instruct}
replicas: 3
secrets:
  apiKeys: callers
  cacheEvents: cache-events
httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateway}]
  hostnames: [chat.example.com]
inferencePool:
  enabled: true
  pickerName: picker-epp
cacheEvents:
  enabled: true
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway}
  pickers:
    - podSelector:
        matchLabels: {llm-d-router-standalone: picker-epp}

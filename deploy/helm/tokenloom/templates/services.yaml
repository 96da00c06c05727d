apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenloom.name" . }}
  labels: {{- include "tokenloom.labels" . | nindent 4 }}
spec:
  selector: {{- include "tokenloom.servers" . | nindent 4 }}
  ports: {{- include "tokenloom.publicPorts" . | nindent 4 }}
---
# Resolves to every ready replica, for gRPC callers that balance their own calls.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenloom.name" . }}-headless
  labels:
    {{- include "tokenloom.labels" . | nindent 4 }}
    app.kubernetes.io/component: headless
spec:
  clusterIP: None
  selector: {{- include "tokenloom.servers" . | nindent 4 }}
  ports:
    {{- include "tokenloom.publicPorts" . | nindent 4 }}
    - name: metrics
      port: 9000
      targetPort: metrics

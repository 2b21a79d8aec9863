# Replace the image. Mount a volume at HF_HOME to keep the weights between restarts.
apiVersion: apps/v1
kind: Deployment
metadata: {name: drafter}
spec:
  selector: {matchLabels: {app: drafter}}
  template:
    metadata: {labels: {app: drafter}}
    spec:
      terminationGracePeriodSeconds: 60
      containers:
        - name: drafter
          image: your-image-with-spectre
          command: [spectre, drafter, --model, Qwen3-0.6B, --host, 0.0.0.0]
          args: [--listen, "tcp://0.0.0.0:30100"]
          env:
            - {name: SPECTRE_API_KEY, valueFrom: {secretKeyRef: {name: spectre, key: api-key}}}
            - {name: SPECTRE_LINK_SECRET, valueFrom: {secretKeyRef: {name: spectre, key: link}}}
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /ready, port: 30001}, periodSeconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: drafter}
spec:
  selector: {app: drafter}
  ports:
    - {name: api, port: 30001}
    - {name: drafts, port: 30100}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: spectre}
spec:
  selector: {matchLabels: {app: spectre}}
  template:
    metadata: {labels: {app: spectre}}
    spec:
      terminationGracePeriodSeconds: 60  # longer than --drain-timeout
      containers:
        # It needs no liveness probe: spectre exits when the target dies or hangs.
        - name: target
          image: your-image-with-spectre
          command: [spectre, up, --target, Qwen3-32B, --host, 0.0.0.0]
          args: [--draft-endpoint, "tcp://drafter:30100"]
          env:
            - {name: SPECTRE_API_KEY, valueFrom: {secretKeyRef: {name: spectre, key: api-key}}}
            - {name: SPECTRE_LINK_SECRET, valueFrom: {secretKeyRef: {name: spectre, key: link}}}
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /ready, port: 30000}, periodSeconds: 5}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: v1
kind: Service
metadata: {name: spectre}
spec:
  selector: {app: spectre}
  ports: [{name: api, port: 30000}]

# Two targets behind SGLang's router, sharing a pool of two drafters. See ../operating.md.
# Replace the image spectre:0.1.0 with the one that you built from the Dockerfile and pushed.
apiVersion: apps/v1
kind: Deployment
metadata: {name: drafter}
spec:
  replicas: 2
  # Targets move their requests off a drafter that stops, so this needs no spare GPU.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app: drafter}}
  template:
    metadata:
      labels: {app: drafter, spectre/drafts: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30001"}
    spec:
      enableServiceLinks: false  # a service named spectre would set SPECTRE_PORT
      shareProcessNamespace: true  # so that an init process reaps orphans
      terminationGracePeriodSeconds: 60  # longer than --drain-timeout
      containers:
        - name: drafter
          image: spectre:0.1.0
          command: [spectre, drafter, --model, Qwen3-0.6B, --host, 0.0.0.0]
          args: [--listen, "tcp://0.0.0.0:30100"]
          ports: [{name: api, containerPort: 30001}, {name: drafts, containerPort: 30100}]
          env:
            - {name: SPECTRE_API_KEY, valueFrom: {secretKeyRef: {name: spectre, key: api-key}}}
            - {name: SPECTRE_LINK_SECRET, valueFrom: {secretKeyRef: {name: spectre, key: link}}}
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /ready, port: api}, periodSeconds: 5}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
# For the small model's own users.
apiVersion: v1
kind: Service
metadata: {name: drafter}
spec:
  selector: {app: drafter}
  ports: [{name: api, port: 30001, targetPort: api}]
---
# Headless, so its name resolves to every ready drafter, and targets follow it as a pool.
apiVersion: v1
kind: Service
metadata: {name: drafters}
spec:
  clusterIP: None
  selector: {spectre/drafts: "true"}
  ports: [{name: drafts, port: 30100, targetPort: drafts}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: drafter}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: drafter}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: spectre}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app: spectre}}
  template:
    metadata:
      labels: {app: spectre}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      enableServiceLinks: false
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 60
      containers:
        # It needs no liveness probe: spectre exits when the target dies or hangs.
        - name: target
          image: spectre:0.1.0
          command: [spectre, up, --target, Qwen3-32B, --host, 0.0.0.0]
          args: [--draft-endpoint, "tcp://drafters:30100"]
          ports: [{name: api, containerPort: 30000}]
          env:
            - {name: SPECTRE_API_KEY, valueFrom: {secretKeyRef: {name: spectre, key: api-key}}}
            - {name: SPECTRE_LINK_SECRET, valueFrom: {secretKeyRef: {name: spectre, key: link}}}
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /ready, port: api}, periodSeconds: 5}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  selector: {matchLabels: {app: router}}
  template:
    metadata: {labels: {app: router}}
    spec:
      enableServiceLinks: false
      serviceAccountName: router
      containers:
        - name: router
          image: spectre:0.1.0
          command: [python3, -m, sglang_router.launch_router]
          args:
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(SPECTRE_API_KEY)
            - --health-check-endpoint=/ready
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=30000
            - --selector=app=spectre
          ports: [{name: api, containerPort: 30000}]
          env:
            - {name: SPECTRE_API_KEY, valueFrom: {secretKeyRef: {name: spectre, key: api-key}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          readinessProbe: {httpGet: {path: /readiness, port: api}, periodSeconds: 5}
---
# Clients come here.
apiVersion: v1
kind: Service
metadata: {name: spectre}
spec:
  selector: {app: router}
  ports: [{name: api, port: 30000, targetPort: api}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: router}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: router}
rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: router}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects: [{kind: ServiceAccount, name: router}]

# Three replicas that share their jobs. Build the image from the Dockerfile beside this file, and
# make a Secret named couchflow with STATE_URL (a postgres:// URL), COUCHFLOW_API_TOKEN,
# COUCHFLOW_STATE_KEY (from "openssl rand -base64 32"), COUCHDB_URL and SHOP_URL.
# For workers on Kafka, only the config differs. Every command finds it:
#
#   kubectl exec deploy/couchflow -- couchflow status
apiVersion: v1
kind: ConfigMap
metadata:
  name: couchflow
data:
  couchflow.json: |
    {
      "state": {"url": "${STATE_URL}", "lease_seconds": 15},
      "metrics": {"enabled": true, "host": "0.0.0.0"},
      "logging": {"console": {"format": "json"}},
      "pipelines": [
        {"name": "orders", "gateway": {"url": "${COUCHDB_URL}"}, "output": {"mode": "postgres", "url": "${SHOP_URL}"}}
      ]
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: couchflow
spec:
  replicas: 3
  selector:
    matchLabels: {app: couchflow}
  template:
    metadata:
      labels: {app: couchflow}
    spec:
      # The drain takes up to 20 seconds, and the last checkpoint 5 more.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      containers:
        - name: couchflow
          image: couchflow
          args: ["run", "--listen", ":8080"]
          workingDir: /config
          envFrom:
            - secretRef: {name: couchflow}
          ports:
            - {name: api, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /_status, port: api}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: couchflow}
---
apiVersion: v1
kind: Service
metadata:
  name: couchflow
spec:
  selector: {app: couchflow}
  ports:
    - {name: api, port: 80, targetPort: api}

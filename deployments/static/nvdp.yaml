# Generated from the chart by `make static`. Set the image, then: kubectl apply -f nvdp.yaml
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "nvidia-device-plugin-daemonset-configs"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
data:
  config.yaml: |
    version: v1
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "nvidia-device-plugin-daemonset"
  labels:
    app.kubernetes.io/name: "nvidia-device-plugin"
    app.kubernetes.io/instance: "nvdp"
  namespace: "kube-system"
spec:
  selector:
    matchLabels:
      name: nvidia-device-plugin-ds
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: nvdp
        app.kubernetes.io/name: nvidia-device-plugin
        name: nvidia-device-plugin-ds
    spec:
      enableServiceLinks: false
      priorityClassName: system-node-critical
      tolerations:
      - key: CriticalAddonsOnly
        operator: Exists
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      automountServiceAccountToken: false
      serviceAccountName: "default"
      serviceAccount: "default"
      containers:
      - name: nvdp
        image: "localhost/nvdp:0.2.0"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError  # `kubectl describe pod` shows why it ended
        command: [nvdp, serve]
        env:
        - name: CONFIG_FILE
          value: /config
        - name: DEV_ROOT_CTR_PATH
          value: /host
        - name: FAIL_ON_INIT_ERROR
          value: "false"
        - name: FALLBACK_STRATEGIES
          value: named,single
        - name: LOG_FORMAT
          value: text
        - name: METRICS_ADDRESS
          value: :9835
        - name: MPS_ROOT
          value: /run/nvidia/mps
        - name: NVIDIA_DRIVER_CAPABILITIES
          value: compute,utility
        - name: NVIDIA_VISIBLE_DEVICES
          value: all
        ports:
        - {name: metrics, containerPort: 9835}
        livenessProbe:  # it asks about nvdp alone: a restart does not cure a sick GPU
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 10m
            memory: 128Mi
        securityContext:
          runAsUser: 0  # the kubelet's folders are root's
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - name: device-plugins
          mountPath: "/var/lib/kubelet/device-plugins"
          readOnly: false
        - name: pod-resources
          mountPath: "/var/lib/kubelet/pod-resources"
          readOnly: true
        - name: state
          mountPath: "/run/nvdp"
          readOnly: false
        - name: dev
          mountPath: "/host/dev"
          readOnly: true
        - {name: config, mountPath: /config, readOnly: true}  # a subPath would never be updated
      volumes:
      - {name: tmp, emptyDir: {}}
      - name: device-plugins
        hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
      - name: pod-resources
        hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
      - name: state
        hostPath: {path: "/run/nvdp", type: DirectoryOrCreate}
      - name: dev
        hostPath: {path: "/dev", type: Directory}
      - {name: config, configMap: {name: "nvidia-device-plugin-daemonset-configs"}}

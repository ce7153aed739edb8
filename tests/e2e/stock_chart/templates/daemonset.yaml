{{- $labels := dict "app.kubernetes.io/name" .Chart.Name "app.kubernetes.io/instance" .Release.Name -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-{{ .Chart.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  updateStrategy: {type: RollingUpdate}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      containers:
      - name: nvidia-device-plugin-ctr
        image: localhost/nvdp:test
        command: [sh, -c, "exec python /plain_plugin.py /plugins nvidia-gpu.sock $(busybox cat /driver/device-ids)"]
        securityContext: {runAsUser: 0}
        volumeMounts:
        - {name: plugins, mountPath: /plugins}
        - {name: program, mountPath: /plain_plugin.py}
        - {name: driver, mountPath: /driver}
      volumes:
      - {name: driver, hostPath: {path: {{ quote .Values.nvidiaDriverRoot }}}}
      - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
      - {name: program, hostPath: {path: {{ quote .Values.podAnnotations.program }}}}

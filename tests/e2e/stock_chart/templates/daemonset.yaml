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
      serviceAccountName: {{ .Release.Name }}-{{ .Chart.Name }}-service-account
      initContainers:
      - name: nvidia-device-plugin-init  # the stock config-manager, which must list nodes at each boot
        image: localhost/nvdp:test
        command:
        - python
        - -c
        - |
          import http.client, os, ssl
          account = "/var/run/secrets/kubernetes.io/serviceaccount"
          tls = ssl.create_default_context(cafile=f"{account}/ca.crt")
          api = http.client.HTTPSConnection(os.environ["KUBERNETES_SERVICE_HOST"], context=tls)
          api.request("GET", "/api/v1/nodes", headers={"Authorization": "Bearer " + open(f"{account}/token").read()})
          assert api.getresponse().status == 200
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

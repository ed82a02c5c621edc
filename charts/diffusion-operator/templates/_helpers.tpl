{{- define "diffusion-operator.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "diffusion-operator.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "diffusion-operator.labels" -}}
{{ include "diffusion-operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "diffusion-operator.metadata" -}}
name: {{ include "diffusion-operator.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "diffusion-operator.labels" . | nindent 2 }}
{{- end }}

{{- define "diffusion-operator.gatewaySelector" -}}
app.kubernetes.io/name: diffusion-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "diffusion-operator.gatewayMetadata" -}}
name: {{ include "diffusion-operator.name" . }}-gateway
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "diffusion-operator.gatewaySelector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list ROOT IMAGE). */}}
{{- define "diffusion-operator.image" -}}
{{- $image := index . 1 -}}
{{ $image.repository }}:{{ $image.tag | default (index . 0).Chart.AppVersion }}
{{- end }}

{{/* A role and its binding. Takes root, name, rules, a namespace that may be empty, and an account if not the operator's. */}}
{{- define "diffusion-operator.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "diffusion-operator.labels" .root | nindent 4 }}
rules: {{- include .rules .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "diffusion-operator.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - kind: ServiceAccount
    name: {{ .account | default (include "diffusion-operator.name" .root) }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

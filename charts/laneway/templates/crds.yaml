{{- /* Helm never upgrades what is in a chart's crds/ directory, so the CRDs are templates, marked to be kept. */}}
{{- range $path, $_ := .Files.Glob "crd-files/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $labels := include "laneway.labels" $ | fromYaml }}
{{- $_ := merge $crd.metadata (dict "labels" $labels "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ toYaml $crd }}
{{- end }}

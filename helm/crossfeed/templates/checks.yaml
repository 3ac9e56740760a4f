{{- include "crossfeed.checkValues" . }}
{{- include "crossfeed.checkLayout" . }}
{{- include "crossfeed.checkCluster" . }}
{{- include "crossfeed.checkBlueGreen" . }}

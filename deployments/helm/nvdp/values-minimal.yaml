# Only the plugin, as the stock chart installs it: one pod with no API access, and no model names.
defaultAlias: ""
devicePlugin:
  enableHostPID: false
controller:
  enabled: false
admission:
  aliases:
    enabled: false
  closedQuotas:
    enabled: false
fence:
  enabled: false
status:
  enabled: false
remoteCommands:
  enabled: false
preflight:
  enabled: false

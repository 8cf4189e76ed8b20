/* Telling systemd how the daemon is, as sd_notify(3) describes. */
#pragma once

/* Does nothing unless a service manager has asked for it. */
void notify_service_manager(const char *state);

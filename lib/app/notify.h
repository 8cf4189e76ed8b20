/* Telling systemd how the daemon is, as sd_notify(3) describes. */
#pragma once

/* The manager's socket, or NULL: from the environment, unless a predecessor has passed it on. */
const char *notify_manager(void);
void notify_set_manager(const char *path);

/* The control group, by which the manager knows its service's processes. The caller frees it. */
char *notify_own_group(void);

/* Does nothing unless a service manager has asked for it. */
void notify_service_manager(const char *state);

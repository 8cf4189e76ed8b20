/* What the files of lib/guest_memory share. */
#pragma once

#include <penstock/guest_memory.h>

/* loss.c: between these two calls, peer_mapping_at() finds a mapping and a SIGBUS in it is caught.
 */
void mapping_register(struct peer_mapping *mapping);
void mapping_unregister(struct peer_mapping *mapping);

/* Telling whether the daemon that has left its name on a shared disk is still there. */
#pragma once

#include <penstock/util.h>
#include <uuid/uuid.h>

/*
 * A process, as another can recognise it. What it could not learn about itself is zeros.
 * Volume stores keep this on disk.
 */
struct claimant {
	uuid_t host_id; /* made of the machine's id and its name, so it lasts through a reboot */
	uuid_t boot_id;
	uint64_t pid_namespace;
	uint64_t start_time; /* in the kernel's ticks since the boot */
	uint32_t pid;
	char host_name[68];
};

void claimant_identify_self(struct claimant *self);

enum presence {
	PRESENCE_GONE,	   /* the kernel says so */
	PRESENCE_RUNNING,  /* the kernel says so; it may be stopped */
	PRESENCE_UNSEEN,   /* in another container, an earlier boot, or a clone of this host */
	PRESENCE_ELSEWHERE /* on another host */
};

enum presence claimant_presence(const struct claimant *other, const struct claimant *self);

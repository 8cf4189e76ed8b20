/* What bdev_nvme_set_options sets. */
#pragma once

#include <jansson.h>
#include <penstock/util.h>

enum timeout_action { TIMEOUT_NONE, TIMEOUT_RESET, TIMEOUT_ABORT };

/* SPDK's three timeouts, for a path on a fabric. */
struct reconnection {
	int32_t ctrlr_loss_timeout_sec;
	uint32_t reconnect_delay_sec, fast_io_fail_timeout_sec;
};

struct drive_options {
	enum timeout_action action_on_timeout;
	uint64_t timeout_us, timeout_admin_us;
	int32_t bdev_retry_count;
	uint32_t keep_alive_timeout_ms;
	struct reconnection reconnection; /* where the attaching call gives none */
};

/* For a drive that is being attached, with SPDK's words for "never" replaced. */
struct drive_options drive_options_in_force(void);

/* For the arguments of a method that takes the three, and for its parameters. */
#define RECONNECTION_FIELDS                                     \
	int32_t ctrlr_loss_timeout_sec;                         \
	uint32_t reconnect_delay_sec, fast_io_fail_timeout_sec; \
	bool has_loss_timeout, has_reconnect_delay, has_fail_timeout

#define RECONNECTION_PARAMS                                                                       \
	RPC_OPTIONAL(ctrlr_loss_timeout_sec,                                                      \
		     "TCP: when a path that is down is given up; -1 for never",                   \
		     RPC_RANGE(-1, INT32_MAX), RPC_GIVEN(has_loss_timeout)),                      \
		RPC_OPTIONAL(reconnect_delay_sec, "TCP: the pause between attempts to reconnect", \
			     RPC_GIVEN(has_reconnect_delay)),                                     \
		RPC_OPTIONAL(                                                                     \
			fast_io_fail_timeout_sec,                                                 \
			"TCP: when requests stop waiting for a path that is down; 0 for never",   \
			RPC_GIVEN(has_fail_timeout))

/* What such arguments give, and otherwise `base`. */
#define RECONNECTION_OF(args, base)                                                        \
	((struct reconnection){(args)->has_loss_timeout ? (args)->ctrlr_loss_timeout_sec   \
							: (base).ctrlr_loss_timeout_sec,   \
			       (args)->has_reconnect_delay ? (args)->reconnect_delay_sec   \
							   : (base).reconnect_delay_sec,   \
			       (args)->has_fail_timeout ? (args)->fast_io_fail_timeout_sec \
							: (base).fast_io_fail_timeout_sec})

int reconnection_check(struct reconnection reconnection, struct error *err);

/* Adds the three to a call's parameters, and returns those. */
json_t *reconnection_save(struct reconnection reconnection, json_t *params);

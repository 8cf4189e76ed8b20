/*
 * The fault bdev: passes requests on to its base, late or wrongly where it has been told to. The
 * bdev_error_* and bdev_delay_* methods each make one, and each use half of what it can do.
 */
#pragma once

#include <penstock/bdev_declaration.h>
#include <penstock/take_over.h>

enum error_type { ERROR_FAILURE, ERROR_NVME_FAILURE, ERROR_PENDING, ERROR_CORRUPT, ERROR_NOMEM };

struct error_rule {
	enum error_type type;
	uint64_t queue_depth; /* of other requests, below which none is hit */
	uint64_t corrupt_offset;
	uint8_t corrupt_value;
};

enum latency {
	LATENCY_AVG_READ,
	LATENCY_P99_READ,
	LATENCY_AVG_WRITE,
	LATENCY_P99_WRITE,
	LATENCY_COUNT
};

struct fault_settings {
	struct error_rule rules[BDEV_OP_COUNT];
	uint64_t latency_us[LATENCY_COUNT];
};

struct fault {
	struct bdev_declaration declaration;
	struct take_over_part part;
	char *name;
	uuid_t uuid;			/* as given, or null */
	struct fault_settings settings; /* each channel has a copy */
	uint32_t
		errors_left[BDEV_OP_COUNT]; /* atomic, so that the count is exact across reactors */
	bool letting_go; /* its users are being drained, so nothing is held back */
	struct fault_channel *channels[REACTOR_MAX]; /* each is its reactor's */
};

static inline struct fault *fault_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration, struct fault, declaration);
}

struct fault_kind {
	struct bdev_declaration_ops declaration;
	const char *product_name;
	void (*describe)(const struct fault *fault, json_t *specific);
};

/* channel.c */
extern const struct bdev_ops fault_ops;

/* With the declaration locked: these hand the settings to the reactors, and let requests go on. */
void fault_apply_wait(struct fault *fault);
void fault_resume_pending_wait(struct fault *fault);

/* fault.c */
#define FAULT_DECLARATION_OPS                                                                   \
	.build_wait = fault_build_wait, .base_resized_wait = bdev_declaration_follow_size_wait, \
	.dismantling_wait = fault_let_go_wait, .only_name = fault_name, .destroy = fault_destroy

int fault_build_wait(struct bdev_declaration *declaration, struct error *err);
void fault_let_go_wait(struct bdev_declaration *declaration);
const char *fault_name(const struct bdev_declaration *declaration);
void fault_destroy(struct bdev_declaration *declaration);
void fault_describe(const struct bdev *bdev, json_t *specific);

int fault_create_wait(const struct fault_kind *kind, const char *name, const char *base_name,
		      const uuid_t uuid, const struct fault_settings *settings, struct error *err);

/* By any name of its bdev, or by the one that it will have. */
struct fault *fault_get(const struct fault_kind *kind, const char *name, struct error *err);

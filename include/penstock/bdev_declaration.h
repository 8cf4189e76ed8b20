/*
 * Bdevs that the configuration stacks on a base, with nothing about them stored on it.
 *
 * A declaration lasts until it is withdrawn. Its bdevs exist whenever its base does, so it may come
 * before the base and outlive it. While they exist, it claims the base; while they do not, it keeps
 * their names for them. A kind that `keeps_base` claims it then too, and follows its moves.
 *
 * It goes by the base's own name, which for a volume is its UUID. Another disk of that name becomes
 * its base, as in SPDK, but its bdevs then have other identities, and no guest takes them for its
 * own.
 */
#pragma once

#include <penstock/bdev_identity.h>
#include <penstock/bdev_module.h>

/* A module embeds this at the start of its own structure. */
struct bdev_declaration {
	const struct bdev_declaration_ops *ops;
	char *given_name; /* of the base */
	struct bdev_waiter waiter;
	struct config_object config;
	struct bdev_desc *base; /* NULL while there is none */

	struct list link; /* until it is withdrawn */
	struct ref ref;
	struct condition bdev_gone;
	struct list bdevs;
	struct mutex activation_lock;
	unsigned active_bdevs;
};

/* A module embeds this at the start of each of the declaration's disks. */
struct declared_bdev {
	struct bdev bdev;
	struct bdev_declaration *declaration;
	struct list link;
};

struct bdev_declaration_ops {
	const char *user;    /* of the base, as in bdev_open_options */
	bool needs_contents; /* likewise */
	/* What it waits for may be a key, and its data must be safe on the base meanwhile. */
	bool keeps_base;

	/* These run with the declaration locked. A build that fails is tried again. */
	int (*build_wait)(struct bdev_declaration *declaration, struct error *err);
	void (*base_resized_wait)(struct bdev_declaration *declaration); /* may be NULL */
	void (*dismantling_wait)(struct bdev_declaration *declaration);	 /* may be NULL */

	const struct config_kind *kind;
	/* One of these says what its bdevs are called. */
	const char *(*only_name)(const struct bdev_declaration *declaration);
	bool (*makes_name)(const struct bdev_declaration *declaration, const char *name);
	void (*destroy)(struct bdev_declaration *declaration);
};

static inline const struct bdev_declaration *bdev_declaration_of(const struct config_object *object)
{
	return container_of(object, struct bdev_declaration, config);
}

static inline const char *bdev_declaration_base_name(const struct bdev_declaration *declaration)
{
	return declaration->waiter.name;
}

/* What to name its bdevs after: the base, or the disk that was moved from under them onto it. */
const char *bdev_declaration_stem(const struct bdev_declaration *declaration);

/* Builds the bdevs now, if the base exists. On failure the declaration is destroyed. */
int bdev_declare_wait(struct bdev_declaration *declaration, const struct bdev_declaration_ops *ops,
		      const char *base_name, struct error *err);

/* Fails only where a guard rail refuses. */
int bdev_withdraw_wait(struct bdev_declaration *declaration, struct error *err);

/* Those of one kind, the oldest first; NULL gives the first. */
struct bdev_declaration *bdev_declaration_next(const struct bdev_declaration_ops *ops,
					       const struct bdev_declaration *previous);

/* For a kind with an `only_name`: by any name of its bdev, or by the one that that will have. */
struct bdev_declaration *bdev_declaration_get(const struct bdev_declaration_ops *ops,
					      const char *name, struct error *err);
int bdev_declaration_delete_wait(const struct bdev_declaration_ops *ops, const char *name,
				 struct error *err);

/* A `base_resized_wait` for one bdev that is as large as its base. */
void bdev_declaration_follow_size_wait(struct bdev_declaration *declaration);

/* Whether `name` is the one that it gave for its base, or any other name of that bdev. */
bool bdev_declaration_is_on(const struct bdev_declaration *declaration, const char *name);

/* The lock keeps its memory and its base. It may have been withdrawn by the time it is granted. */
void bdev_declaration_lock_wait(struct bdev_declaration *declaration);
void bdev_declaration_unlock(struct bdev_declaration *declaration);

/* For build_wait: `size` zeroed bytes, beginning with a bdev that is like the base and has no name.
 */
void *declared_bdev_create(struct bdev_declaration *declaration, size_t size,
			   const struct bdev_ops *ops);

/* A null UUID becomes one that follows from the base's and `seed`. On failure the disk is freed. */
int declared_bdev_register_wait(struct declared_bdev *disk, const char *seed, struct error *err);

static inline struct bdev_desc *declared_bdev_base(const struct bdev *bdev)
{
	return container_of(bdev, struct declared_bdev, bdev)->declaration->base;
}

/* For the disks' bdev_ops. */
struct bdev_desc *declared_bdev_base_at(const struct bdev *bdev, unsigned index);
int declared_bdev_activate_wait(struct bdev *bdev, struct error *err);
void declared_bdev_deactivate_wait(struct bdev *bdev);
bool declared_bdev_cache_id(const struct bdev *bdev, uuid_t id);
void declared_bdev_destroy_wait(struct bdev *bdev);

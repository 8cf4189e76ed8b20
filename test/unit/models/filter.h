/* Toy bdevs on two bases, one for each use that child requests are meant for. */
#pragma once

#include <penstock/bdev_piece.h>

#define FILTER_STRIPE_BYTES (8 * KiB)
#define FILTER_KEY 0x5a

enum filter_kind {
	FILTER_MIRROR, /* writes to both, and reads from the second where the first fails */
	FILTER_STRIPE,
	FILTER_CIPHER, /* a mirror that stores each byte XOR FILTER_KEY */
};

struct filter {
	struct bdev bdev;
	enum filter_kind kind;
	struct bdev_desc *bases[2];
};

/* It claims its bases, the first perhaps to be inserted. Unregister it before them. */
struct filter *filter_create_wait(const char *name, enum filter_kind kind, struct bdev *first,
				  struct bdev *second, bool to_insert);

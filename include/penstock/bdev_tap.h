/*
 * A tap takes over the changes and flushes of a bdev, inside its channels: after its checks, pauses
 * and rate limits, and before its module. Unlike a filter it is no part of the stack, so the bdev
 * keeps its users, its names and its place in the configuration. A bdev has one tap at a time.
 *
 * The tap's `submit` ends each request with bdev_tap_pass() or bdev_make_pieces(). Children for the
 * tapped bdev go straight on to its module, and a pause of that bdev waits for their parents.
 */
#pragma once

#include <penstock/bdev_piece.h>

struct bdev_tap {
	struct bdev bdev; /* its owner sets `ops`, `child_count` and `piece_room` */
	struct bdev_desc *own, *tapped;
};

/* `tapped` stays open, and on that bdev, until the tap has been stopped. */
int bdev_tap_open_wait(struct bdev_tap *tap, struct bdev_desc *tapped, struct error *err);

/* These wait for no request and take no lock. The second may be called in any state. */
void bdev_tap_start_wait(struct bdev_tap *tap);
void bdev_tap_stop_wait(struct bdev_tap *tap);

/* After either: returns when the requests that came before it have completed. */
void bdev_tap_barrier_wait(struct bdev_tap *tap);

/* It has no requests any more. Waits for children that it has abandoned. */
void bdev_tap_close_wait(struct bdev_tap *tap);

/* On a reactor: lets a request go on as if there were no tap. */
void bdev_tap_pass(const struct bdev_tap *tap, struct bdev_io *io);

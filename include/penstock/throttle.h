/*
 * Holding requests to a rate that several reactors share, without holding up a drain.
 *
 * A bucket is one atomic: the time up to which its allowance has been given away. A reactor
 * reserves a slice of it at a time, and may spend the slice once its time has come. Reservations
 * are served in the order made, so nobody starves, and no request goes to another thread.
 */
#pragma once

#include <penstock/control.h>

/* Of requests, or of bytes. Only `next_ticks` changes once it is in use. */
struct throttle_bucket {
	_Alignas(CACHE_LINE) uint64_t next_ticks;
	uint64_t burst_ticks; /* the most unused time that is saved up */
	uint64_t slice;	      /* the least that is reserved at once */
	double ticks_per_unit;
};

/* It begins full. `rate` is in units a second, and not 0. */
void throttle_bucket_init(struct throttle_bucket *bucket, uint64_t rate, uint64_t slice_us,
			  uint64_t burst_us);

#define THROTTLE_MAX_BUCKETS 6

/* What one reactor has reserved, for requests that pay into the same buckets. Begins zeroed. */
struct throttle_account {
	uint64_t ready_ticks; /* nothing is spent before this */
	unsigned count;
	struct throttle_credit {
		uint64_t units;
		bool counts_bytes;
		struct throttle_bucket *bucket;
	} credits[THROTTLE_MAX_BUCKETS];
};

void throttle_account_add(struct throttle_account *account, struct throttle_bucket *bucket,
			  bool counts_bytes);

/* Pays for one request, or returns false: it is then to be offered again at `ready_ticks`. */
bool throttle_admit(struct throttle_account *account, uint64_t bytes, uint64_t now_ticks);

/* Pays for a request that cannot wait. Later ones wait the longer. */
void throttle_overdraw(struct throttle_account *account, uint64_t bytes, uint64_t now_ticks);

/* Where requests come from: a guest's queue. It belongs to that queue's reactor. */
struct throttle_source {
	const struct gate *gate; /* which its requests are inside */
	bool was_held;		 /* set when one of them has to wait for a limit */
	uint64_t barred_until_ticks, barred_in_epoch;
};

/*
 * A drain lets held requests through on credit, and a guest can ask for drains. So the source of
 * one that runs up debt upon debt is barred: it leaves new requests in its ring until it has paid.
 */
void throttle_bar(struct throttle_source *source, uint64_t until_ticks);
bool throttle_is_barred(const struct throttle_source *source);
/* For when a limit has changed. It lifts those of every source. */
void throttle_lift_bars(void);

/* Set while a source submits. A request that is sent later, from a callback, has none. */
extern __thread struct throttle_source *throttle_source;

/* Whoever holds requests asks throttle_is_awaited() about them at least this often. */
#define THROTTLE_REVIEW_US 10000

/*
 * Whether a drain on this reactor may be waiting for a request whose source has this gate, or that
 * has none (NULL). The gate is only compared, so it may have gone.
 */
bool throttle_is_awaited(const struct gate *gate);

/*
 * gate_drain_wait(), but no limit keeps it waiting for long. At the timeout it returns with
 * requests still inside.
 */
void throttle_drain_wait(struct reactor *reactor, struct gate *gate, uint64_t timeout_us);

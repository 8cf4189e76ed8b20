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

/* The most bytes that all of its buckets allow in that time. */
uint64_t throttle_bytes_within(const struct throttle_account *account, uint64_t us);

/*
 * A drain does not wait for a limit: the requests that it waits for are let through on credit. But
 * a guest can ask for drains. So one that borrows again before it has paid is barred: its queues
 * leave new requests in their rings until it has.
 *
 * The members of these two are for any thread, with load_once() and store_once().
 */

/* A controller's. It outlasts the queues, which a guest can delete and make again. Begins zeroed.
 */
struct throttle_debt {
	uint64_t began_ticks, paid_ticks;
	uint64_t limit_changes; /* it is forgiven at the next */
	bool bars;
	/* A drain of one queue lends to all, since its commands may be in line behind theirs. */
	unsigned drains;
	uint64_t lends_from_ticks; /* 0 while there is none */
};

/* Where requests come from: one of a controller's queues. It outlasts them. */
struct throttle_source {
	struct throttle_debt *debt;
	const void *exempt_from; /* a bdev whose limits it does not pay; or NULL */
	bool met_limit;		 /* set when a request waits or borrows: time to look for a bar */
	bool awaits_space;	 /* its front end calls bdev_await_space() */
	unsigned drains;	 /* of this source alone */
};

/* Set while a source submits. */
extern __thread struct throttle_source *throttle_source;

/* Notes that a request has been let through on credit, which will be paid for at `paid_ticks`. */
void throttle_lend(struct throttle_source *source, uint64_t submitted_ticks, uint64_t paid_ticks);

/* In ticks, or 0 where it is not barred. */
uint64_t throttle_barred_until(const struct throttle_source *source);

/* For a take-over: whether there is anything to pass on, and what revives it in the successor. */
bool throttle_debt_is_owed(const struct throttle_debt *debt);
void throttle_debt_renew(struct throttle_debt *debt);

/* For when a limit has changed. It lifts those of every source. */
void throttle_lift_bars(void);

/* Whoever holds requests asks this about their sources, every THROTTLE_REVIEW_US or more often. */
bool throttle_is_drained(const struct throttle_source *source);

#define THROTTLE_REVIEW_US 10000

/* On a reactor, for as long as requests are held: `timer` begins a review once `due_ticks` has
 * come. */
struct throttle_review {
	struct timer timer;
	uint64_t due_ticks;
	struct list link;
};

void throttle_review_start(struct throttle_review *review);

/* Brings all of this reactor's reviews forward, for a drain that cannot wait. */
void throttle_review_now(void);

/* Around a drain that the caller waits for by itself. Limits give way after `grace_us`. */
void throttle_drain_begin(struct throttle_source *source, uint64_t grace_us);
void throttle_drain_end(struct throttle_source *source);

/*
 * gate_drain_wait(), for the gate that a source's requests are inside. No limit keeps it waiting
 * for long. At the timeout it returns with requests still inside.
 */
void throttle_drain_wait(struct throttle_source *source, struct reactor *reactor, struct gate *gate,
			 uint64_t timeout_us);

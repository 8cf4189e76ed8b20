/*
 * A guest that acts at any point of its queue's work, while that queue is flipped at random between
 * spinning and sleeping.
 *
 * It sends nothing more until all that it has sent is answered, and once it has halted it learns of
 * answers only by interrupt. So one lost kick or interrupt stops it for good, and fails the test.
 */
#pragma once

#include <penstock/queue.h>

struct guest_driver {
	void (*send)(void);	   /* a batch */
	void (*kick)(void);	   /* if the device wants that */
	void (*arm)(void);	   /* asks for an interrupt */
	bool (*reap)(void);	   /* returns whether it found answers */
	bool (*is_answered)(void); /* all that it has sent */
};

struct guest_options {
	const struct guest_driver *driver;
	struct queue *queue; /* running; it is moved to the first reactor */
	int interrupt_fd;
	unsigned batches;
	bool is_apart; /* it runs on a core of its own, and not between the queue's steps */
};

void guest_run_wait(const struct guest_options *options);

/* On the queue's reactor: one more point, beside those before and after each of its ops. */
void guest_point(void);

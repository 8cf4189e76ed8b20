#pragma once

#include <openssl/ssl.h>
#include <penstock/tls.h>

struct tls {
	SSL *ssl;

	unsigned stray_messages; /* that have come in this read, and are no data */

	/* For the handshake. The key is wiped after it. */
	struct tls_psk psk;
	tls_find_psk *find;
	void *find_arg;

	/* Small parts are gathered, so that they share a record and a system call. */
	size_t record_length; /* not 0 while the socket has yet to take all of it */
	uint8_t record[SSL3_RT_MAX_PLAIN_LENGTH];
};

/* Returns 0 once the socket has one of poll(2)'s `events`, or an error. */
int tls_ready_wait(int fd, uint32_t events, uint64_t start_ticks, uint64_t timeout_us);

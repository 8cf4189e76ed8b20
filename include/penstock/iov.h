/* Copying to, from and out of scatter-gather lists. */
#pragma once

#include <penstock/util.h>
#include <sys/uio.h>

/* These start `skip` bytes into the list, stop at its end, and return the bytes handled. */
size_t iov_gather(const struct iovec *iov, unsigned count, size_t skip, void *to, size_t length);
size_t iov_scatter(const struct iovec *iov, unsigned count, size_t skip, const void *from,
		   size_t length);
size_t iov_zero(const struct iovec *iov, unsigned count, size_t skip, size_t length);

/*
 * Describes `length` bytes, from `skip` on, in `slice`, which has room for `count` entries.
 * Returns the entries used, none of them empty.
 */
unsigned iov_slice(const struct iovec *iov, unsigned count, size_t skip, size_t length,
		   struct iovec *slice);

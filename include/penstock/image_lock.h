/*
 * The lock on an image, which keeps daemons, our tools and QEMU out of each other's way.
 *
 * It is an OFD lock, so it lasts until the last request on its descriptor has ended. Each function
 * may block, and gives -EAGAIN where another has the image.
 */
#pragma once

#include <stdbool.h>

/* Keeps out other writers, and readers that have not said that they can stand one. */
int image_lock_to_write(int fd);

/* Keeps out writers. */
int image_lock_to_read(int fd);

void image_lock_release(int fd);

/* Whether image_lock_to_write() has succeeded on another descriptor. */
bool image_has_other_daemon(int fd);

/* The values of --socket-owner and --socket-mode. */
#pragma once

#include <penstock/control.h>

/* "USER", "USER:GROUP" or ":GROUP", by name or by number. */
int parse_socket_owner(const char *text, struct socket_access *access, struct error *err);
int parse_socket_mode(const char *text, struct socket_access *access, struct error *err);

/* Digits alone, and no more than `max`. */
bool parse_number(const char *text, int base, unsigned long max, unsigned *number);

/* The daemon's counters, in Prometheus's text format. */
#pragma once

#include <penstock/util.h>
#include <stdio.h>

int metrics_write_wait(FILE *out, struct error *err);

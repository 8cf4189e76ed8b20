/* The real record, on the simulated state file. Link-time optimisation would get past --wrap. */
#define config_save_wait save_simulated_state_wait
#include "module/bdev/raid/record.c" /* NOLINT(bugprone-suspicious-include) */

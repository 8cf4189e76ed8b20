/* Jobs in a take-over. All of them are one part, which is saved at the first step. */
#include "internal.h"

#include <string.h>

static struct list kinds = LIST_INIT(kinds);
static bool is_held;
static struct condition settled; /* a job has come to rest, or has ended */

void job_kind_register(struct job_kind *kind)
{
	list_append(&kinds, &kind->link);
}

static const struct job_kind *kind_of(const struct job *job)
{
	const struct job_kind *kind;

	list_for_each(kind, &kinds, link)
		if (!strcmp(kind->name, job->kind))
			return kind;
	return NULL;
}

bool job_must_rest(const struct job *job)
{
	return is_held && !job->error.code && !job->is_to_complete && !job->is_committed &&
	       kind_of(job);
}

void job_set_resting(struct job *job, bool is_resting)
{
	job->is_resting = is_resting;
	condition_broadcast(&settled);
}

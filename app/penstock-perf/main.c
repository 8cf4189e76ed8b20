/* penstock-perf: opens the disks, runs their jobs, watches over them and reports. */
#include "perf.h"

#include <inttypes.h>
#include <math.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <unistd.h>

#define LOOK_PERIOD_US 50000
#define DRAIN_PERIOD_US 1000

#define for_each_job(job, disk) \
	for (struct job *job = (disk)->jobs; job < (disk)->jobs + (disk)->job_count; job++)

static int choose_bdevs(struct error *err)
{
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (!bdev->claim && !(bdev->read_only && workload_writes()))
			disk_add(&bdev_disk, bdev->name);
	if (list_is_empty(&options.disks))
		return error_set(err, -ENODEV,
				 "%s makes no bdev that is unclaimed%s; name one with -T",
				 options.app.config_path, workload_writes() ? " and writable" : "");
	return 0;
}

static int open_disk_wait(struct disk *disk, unsigned *next_reactor, struct error *err)
{
	if (!(disk->ops->ops & BIT(options.workload->op)))
		return error_set(err, -ENOTSUP, "-w %s is for bdevs; attach it as one",
				 options.workload->name);
	disk->depth = disk->depth ?: options.depth;
	disk->rate = disk->rate ?: options.rate;
	disk->job_count = options.queues ?: options.every_core ? reactor_count() : 1;
	disk->jobs = zalloc_aligned(disk->job_count * sizeof(*disk->jobs));
	for_each_job(job, disk) {
		job->disk = disk;
		job->index = job - disk->jobs;
		job->reactor = reactor_at((*next_reactor)++ % reactor_count());
	}
	if (disk->ops->open_wait(disk, err))
		return err->code;
	for_each_job(job, disk)
		if (job_prepare(job, err))
			return err->code;
	return 0;
}

static int open_disks_wait(struct error *err)
{
	unsigned next_reactor = 0;
	struct disk *disk;

	if (list_is_empty(&options.disks) && choose_bdevs(err))
		return err->code;
	list_for_each(disk, &options.disks, link)
		if (open_disk_wait(disk, &next_reactor, err))
			return error_prefix(err, "%s", disk->name);
	return 0;
}

static void close_disks_wait(void)
{
	struct disk *disk;

	list_for_each_safe(disk, &options.disks, link) {
		if (disk->jobs)
			disk->ops->close_wait(disk);
		for (unsigned i = 0; i < disk->job_count; i++)
			job_destroy(&disk->jobs[i]);
		list_remove(&disk->link);
		free(disk->jobs);
		free(disk->name);
		free(disk);
	}
}

struct job_call {
	void (*run)(struct job *job);
};

static void call_own_jobs(void *arg)
{
	const struct job_call *call = arg;
	struct disk *disk;

	list_for_each(disk, &options.disks, link)
		for_each_job(job, disk)
			if (job->reactor == reactor_self())
				call->run(job);
}

static void call_jobs_wait(void (*run)(struct job *job))
{
	reactors_call_wait(call_own_jobs, &(struct job_call){run});
}

static uint64_t us_since(uint64_t ticks)
{
	return env_ticks_to_ns(env_ticks() - ticks) / 1000;
}

/* A device that holds requests could still write to their buffers, so nothing can be closed. */
static void check_for_stall(struct job *job)
{
	uint64_t completions = load_once(job->completions);

	if (completions != job->seen_completions || !job->seen_ticks) {
		job->seen_completions = completions;
		job->seen_ticks = env_ticks();
	} else if (us_since(job->seen_ticks) > options.stall_us) {
		log_error("%s: no request has come back for %g s; -k sets that limit",
			  job->disk->name, (double)options.stall_us / 1e6);
		_exit(EXIT_FAILURE);
	}
}

struct survey {
	uint64_t completions;
	bool busy;	/* requests are still to come back */
	bool must_stop; /* for the reason in `failure` */
	struct error failure;
};

static void note_failure(struct survey *survey, const struct disk *disk, const struct error *err,
			 bool fatal)
{
	if (!survey->failure.code)
		error_set(&survey->failure, err->code, "%s: %s", disk->name, err->message);
	survey->must_stop |= fatal;
}

static void take_survey(struct survey *survey)
{
	struct disk *disk;
	struct error err;

	survey->completions = 0;
	survey->busy = false;
	list_for_each(disk, &options.disks, link) {
		if (disk->ops->check && disk->ops->check(disk, &err))
			note_failure(survey, disk, &err, true);
		for_each_job(job, disk) {
			bool abandoned = load_once(disk->abandoned);

			if (load_acquire(job->failed))
				note_failure(survey, disk, &job->failure,
					     abandoned || !options.survive_errors);
			if (load_once(job->in_flight) && !abandoned) {
				survey->busy = true;
				check_for_stall(job);
			} else {
				job->seen_ticks = 0;
			}
			survey->completions += load_once(job->completions);
		}
	}
}

static void watch_wait(struct survey *survey, uint64_t duration_us, uint64_t progress_us)
{
	uint64_t began = env_ticks(), now_us = 0, reported_us = 0,
		 due_us = progress_us ?: UINT64_MAX;

	take_survey(survey);
	for (uint64_t reported = survey->completions; now_us < duration_us;) {
		if (survey->must_stop || app_is_stopping())
			return;
		fiber_sleep_wait(MIN(MIN(duration_us, due_us) - now_us, LOOK_PERIOD_US));
		take_survey(survey);
		now_us = us_since(began);
		if (!progress_us || now_us < due_us)
			continue;
		report_progress((double)now_us / 1e6, (double)(survey->completions - reported) *
							      1e6 / (double)(now_us - reported_us));
		reported = survey->completions;
		reported_us = now_us;
		due_us = round_down(now_us, progress_us) + progress_us;
	}
}

/* NAN where no process is watched, or it has gone. */
static double watched_seconds(void)
{
	struct timespec time;

	if (!options.watched_pid || clock_gettime(options.watched_clock, &time))
		return NAN;
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int measure_wait(struct error *err)
{
	struct survey survey = {0};

	call_jobs_wait(job_start);
	if (options.warmup_us) {
		watch_wait(&survey, options.warmup_us, 0);
		call_jobs_wait(job_begin_counting);
	}

	uint64_t began_ticks = env_ticks();
	double watched = watched_seconds();

	watch_wait(&survey, options.run_us, options.progress_us);
	watched = (watched_seconds() - watched) * 1e6 / (double)MAX(us_since(began_ticks), 1U);
	call_jobs_wait(job_stop);
	for (take_survey(&survey); survey.busy; take_survey(&survey))
		fiber_sleep_wait(DRAIN_PERIOD_US);
	call_jobs_wait(job_detach);
	take_survey(&survey); /* the last request to come back may have failed */
	if (report_results(watched, err) && !survey.failure.code)
		return err->code;
	*err = survey.failure;
	return err->code;
}

static int main_wait(void *arg, struct error *err)
{
	int rc = open_disks_wait(err) ?: measure_wait(err);

	(void)arg;
	close_disks_wait();
	return rc;
}

int main(int argc, char **argv)
{
	struct error err;
	int rc = options_parse(argc, argv, &err);

	options.app.main_wait = main_wait;
	if (!rc)
		rc = app_run(&options.app, &err);
	if (rc < 0)
		log_error("%s", err.message);
	return rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* The fault bdev on a reactor. Requests are delayed before they go to the base, not after. */
#include "fault.h"

#include <penstock/bdev_piece.h>
#include <penstock/env.h>

/* Requests that wait out the same latency, each with the time of its arrival in scratch[0]. */
struct delay_line {
	struct timer timer;
	struct bdev_io_list waiting;
	uint64_t latency_ticks;
	const struct bdev_desc *lower;
};

struct fault_channel {
	struct bdev_channel base;
	struct fault *fault;
	const struct bdev_desc *lower;
	struct error_rule rules[BDEV_OP_COUNT];
	struct error_rule corruptions[2]; /* the last of reads and of writes, for those under way */
	bool holds_back;
	uint32_t transfers[2]; /* reads and writes */
	struct bdev_io_list pending;
	struct delay_line lines[LATENCY_COUNT];
};

static struct fault_channel *channel_of(struct bdev_channel *base)
{
	return container_of(base, struct fault_channel, base);
}

static void run_line(struct timer *timer)
{
	struct delay_line *line = container_of(timer, struct delay_line, timer);
	struct bdev_io *io;

	while ((io = line->waiting.first)) {
		uint64_t due_ticks = io->scratch[0] + line->latency_ticks;

		if (due_ticks > reactor_now()) {
			timer_start(timer, due_ticks);
			return;
		}
		bdev_forward(bdev_channel(line->lower), bdev_io_list_take(&line->waiting));
	}
}

static void delay(struct fault_channel *channel, struct bdev_io *io)
{
	bool one_in_a_hundred = ++channel->transfers[io->op] % 100 == 0;
	enum latency latency = io->op == BDEV_READ ? LATENCY_AVG_READ : LATENCY_AVG_WRITE;
	struct delay_line *line = &channel->lines[latency + one_in_a_hundred];

	io->scratch[0] = reactor_now();
	bdev_io_list_append(&line->waiting, io);
	if (line->waiting.first == io)
		run_line(&line->timer);
}

/* In the piece's own buffer, since those of a write are not ours to change. */
static void corrupt(struct bdev_piece *piece)
{
	const struct error_rule *rule = &channel_of(piece->channel)->corruptions[piece->parent->op];
	uint64_t at = rule->corrupt_offset - piece->skip;

	if (at < piece->length)
		((uint8_t *)piece->buffer)[at] ^= rule->corrupt_value;
}

static void corrupt_what_was_read(struct bdev_piece *piece)
{
	corrupt(piece);
	bdev_piece_end_as_children(piece);
}

static void start_piece(struct bdev_piece *piece)
{
	bool reads = piece->parent->op == BDEV_READ;

	if (!reads)
		corrupt(piece);
	bdev_child_prepare(piece, 0, channel_of(piece->channel)->lower);
	bdev_children_submit(piece, reads ? corrupt_what_was_read : bdev_piece_end_as_children);
}

static bool is_transfer(const struct bdev_io *io)
{
	return io->op == BDEV_READ || io->op == BDEV_WRITE;
}

/* Whether the rule for its op applies to this request, which then uses up one of its errors. */
static bool is_hit(struct fault_channel *channel, const struct bdev_io *io)
{
	const struct error_rule *rule = &channel->rules[io->op];
	uint32_t *errors_left = &channel->fault->errors_left[io->op];
	uint32_t left = load_once(*errors_left);

	if (!left || channel->base.gate.inside <= rule->queue_depth)
		return false;
	if (rule->type == ERROR_CORRUPT && (!is_transfer(io) || rule->corrupt_offset >= io->length))
		return false;
	while (left && !__atomic_compare_exchange_n(errors_left, &left, left - 1, true,
						    __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		continue;
	return left;
}

static void submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct fault_channel *channel = channel_of(base);
	const struct error_rule *rule = &channel->rules[io->op];
	/* A shortage would only have made the request wait its turn, so that error changes nothing.
	 */
	enum error_type error = is_hit(channel, io) ? rule->type : ERROR_NOMEM;

	if (error == ERROR_FAILURE || error == ERROR_NVME_FAILURE) {
		bdev_complete(io, -EIO);
	} else if (error == ERROR_PENDING && channel->holds_back) {
		bdev_io_list_append(&channel->pending, io);
	} else if (error == ERROR_CORRUPT) {
		channel->corruptions[io->op] = *rule;
		bdev_make_pieces(base, io, 0, BDEV_PIECE_BUFFERED);
	} else if (is_transfer(io)) {
		delay(channel, io);
	} else {
		bdev_forward(bdev_channel(channel->lower), io);
	}
}

static void resume_pending(void *arg)
{
	struct fault_channel *channel = ((struct fault *)arg)->channels[reactor_index()];
	struct bdev_io *io;

	while (channel && (io = bdev_io_list_take(&channel->pending)))
		bdev_forward(bdev_channel(channel->lower), io);
}

/* A new latency holds for the requests that are already waiting, too. */
static void apply(void *arg)
{
	struct fault *fault = arg;
	struct fault_channel *channel = fault->channels[reactor_index()];

	if (!channel)
		return;
	channel->holds_back = !load_once(fault->letting_go);
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		channel->rules[op] = fault->settings.rules[op];
	for (enum latency i = 0; i < LATENCY_COUNT; i++) {
		uint64_t us = channel->holds_back ? load_once(fault->settings.latency_us[i]) : 0;

		channel->lines[i].latency_ticks = env_ticks_from_us(us);
		run_line(&channel->lines[i].timer);
	}
}

void fault_apply_wait(struct fault *fault)
{
	reactors_call_wait(apply, fault);
}

void fault_resume_pending_wait(struct fault *fault)
{
	reactors_call_wait(resume_pending, fault);
}

static void channel_start(struct bdev_channel *base)
{
	struct fault_channel *channel = channel_of(base);

	channel->fault =
		fault_of(container_of(base->bdev, struct declared_bdev, bdev)->declaration);
	channel->lower = declared_bdev_base(base->bdev);
	for (enum latency i = 0; i < LATENCY_COUNT; i++)
		channel->lines[i] =
			(struct delay_line){.timer.expired = run_line, .lower = channel->lower};
	channel->fault->channels[reactor_index()] = channel;
	apply(channel->fault);
}

static void channel_stop(struct bdev_channel *base)
{
	struct fault_channel *channel = channel_of(base);

	for (enum latency i = 0; i < LATENCY_COUNT; i++)
		timer_stop(&channel->lines[i].timer);
	channel->fault->channels[reactor_index()] = NULL;
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	return bdev_extent_wait(declared_bdev_base(bdev), offset, length);
}

const struct bdev_ops fault_ops = {
	.channel_size = sizeof(struct fault_channel),
	.submit = submit,
	.start_piece = start_piece,
	.base = declared_bdev_base_at,
	.is_filter = true,
	.channel_start = channel_start,
	.channel_stop = channel_stop,
	.activate_wait = declared_bdev_activate_wait,
	.deactivate_wait = declared_bdev_deactivate_wait,
	.cache_id = declared_bdev_cache_id,
	.extent_wait = extent_wait,
	.describe = fault_describe,
	.destroy_wait = declared_bdev_destroy_wait,
	.hands_over = true,
};

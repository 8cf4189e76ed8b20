/*
 * MSI-X and INTx. Reactors signal a vector's eventfd themselves. The INTx pin is decided on the
 * control thread, in order with the client's writes: an interrupt that came after the guest had
 * dealt with its cause would stay raised in the client for good.
 */
#include "internal.h"

#include <penstock/peer_event.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

static struct vfio_user_client *client_of(struct interrupts *interrupts)
{
	return container_of(interrupts, struct vfio_user_client, interrupts);
}

void vfio_user_interrupt(const struct vfio_user_server *server, unsigned vector)
{
	struct interrupts *interrupts = &server->client->interrupts;
	int fd = load_acquire(interrupts->vector_fds[vector]);

	if (likely(fd >= 0))
		peer_event_signal(fd);
	else if (load_once(interrupts->intx_fd) >= 0)
		eventfd_write(interrupts->review_fd, 1);
	else
		store_once(interrupts->missed[vector], true);
}

bool vfio_user_uses_intx(const struct vfio_user_server *server)
{
	return server->client->interrupts.intx_fd >= 0 &&
	       vfio_user_config_allows_intx(server->client);
}

/*
 * The pin masks itself, until the client says that the guest has seen to it. In a take-over both
 * daemons may raise it for one cause, which a level does not show.
 */
void vfio_user_review_intx(struct vfio_user_client *client)
{
	struct vfio_user_server *server = client->server;

	if (client->closing || client->interrupts.intx_masked || !vfio_user_uses_intx(server) ||
	    !server->ops->intx_asserted(server))
		return;
	client->interrupts.intx_masked = true;
	peer_event_signal(client->interrupts.intx_fd);
}

static void review_asked(struct watch *watch, uint32_t events)
{
	(void)events;
	vfio_user_review_intx(client_of(container_of(watch, struct interrupts, review)));
}

static void unmask_asked(struct watch *watch, uint32_t events)
{
	struct interrupts *interrupts = container_of(watch, struct interrupts, unmask);

	(void)events;
	interrupts->intx_masked = false;
	vfio_user_review_intx(client_of(interrupts));
}

int vfio_user_interrupts_open(struct interrupts *interrupts, struct error *err)
{
	for (unsigned i = 0; i < VFIO_USER_MAX_VECTORS; i++)
		interrupts->vector_fds[i] = -1;
	interrupts->intx_fd = interrupts->unmask_fd = -1;
	interrupts->review.ready = review_asked;
	interrupts->unmask.ready = unmask_asked;
	interrupts->review_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int rc = interrupts->review_fd < 0 ? -errno
					   : watch_start(&interrupts->review, interrupts->review_fd,
							 EPOLLIN | EPOLLET);

	return rc ? error_set(err, rc, "cannot create an eventfd: %s", strerror(-rc)) : 0;
}

void vfio_user_interrupts_close(struct interrupts *interrupts)
{
	watch_stop(&interrupts->review);
	watch_stop(&interrupts->unmask);
	close_fd(&interrupts->review_fd);
	close_fd(&interrupts->unmask_fd);
	close_fd(&interrupts->intx_fd);
	for (unsigned i = 0; i < VFIO_USER_MAX_VECTORS; i++)
		close_fd(&interrupts->vector_fds[i]);
}

static unsigned irq_count(const struct vfio_user_server *server, uint32_t index)
{
	return index == VFIO_PCI_MSIX_IRQ_INDEX ? server->vector_count
						: index == VFIO_PCI_INTX_IRQ_INDEX;
}

int vfio_user_irq_info(struct vfio_user_client *client, struct vfio_user_message *message,
		       struct error *err)
{
	struct vfio_irq_info *info = &message->irq_info;

	if (info->index >= VFIO_PCI_NUM_IRQS)
		return error_set(err, -EINVAL, "there is no kind of interrupt %u", info->index);
	info->argsz = message->reply_size = sizeof(*info);
	info->count = irq_count(client->server, info->index);
	info->flags = VFIO_IRQ_INFO_EVENTFD;
	if (info->index == VFIO_PCI_INTX_IRQ_INDEX)
		info->flags |= VFIO_IRQ_INFO_MASKABLE | VFIO_IRQ_INFO_AUTOMASKED;
	return 0;
}

/* The descriptor for the command's `i`th interrupt, or -1 where it takes them away. */
static int take_fd(struct vfio_user_message *message, unsigned i)
{
	if (i >= message->fd_count)
		return -1;

	int fd = message->fds[i];

	message->fds[i] = -1;
	return fd;
}

static void do_nothing(void *arg)
{
	(void)arg;
}

/* A guest changes these whenever it moves an interrupt, which must not cost it a drain. */
static void replace_vectors_wait(struct interrupts *interrupts, struct vfio_user_message *message,
				 unsigned start, unsigned count)
{
	int old_fds[VFIO_USER_MAX_VECTORS];

	for (unsigned i = 0; i < count; i++) {
		old_fds[i] = interrupts->vector_fds[start + i];
		store_release(interrupts->vector_fds[start + i], take_fd(message, i));
	}
	reactors_call_wait(do_nothing, NULL); /* after which none is using an old one */
	for (unsigned i = 0; i < count; i++) {
		int fd = interrupts->vector_fds[start + i];

		close_fd(&old_fds[i]);
		if (fd >= 0 &&
		    __atomic_exchange_n(&interrupts->missed[start + i], false, __ATOMIC_RELAXED))
			peer_event_signal(fd);
	}
}

static void replace_intx(struct interrupts *interrupts, int fd)
{
	int old_fd = interrupts->intx_fd;

	store_once(interrupts->intx_fd, fd);
	close_fd(&old_fd);
	interrupts->intx_masked = false;
}

int vfio_user_watch_unmask(struct interrupts *interrupts, struct error *err)
{
	int fd = interrupts->unmask_fd;
	int rc = fd < 0 ? 0 : watch_start(&interrupts->unmask, fd, EPOLLIN | EPOLLET);

	return rc ? error_set(err, rc, "cannot watch the eventfd: %s", strerror(-rc)) : 0;
}

static int replace_unmask(struct interrupts *interrupts, int fd, struct error *err)
{
	watch_stop(&interrupts->unmask);
	close_fd(&interrupts->unmask_fd);
	interrupts->unmask_fd = fd;
	return vfio_user_watch_unmask(interrupts, err);
}

static int set_eventfds_wait(struct interrupts *interrupts, struct vfio_user_message *message,
			     uint32_t action, struct error *err)
{
	const struct vfio_user_irq_set *set = &message->irq_set;

	if (message->fd_count && message->fd_count != set->count)
		return error_set(err, -EINVAL, "%u descriptors came for %u interrupts",
				 message->fd_count, set->count);
	for (unsigned i = 0; i < message->fd_count; i++)
		if (peer_event_accept(message->fds[i], err))
			return err->code;

	if (set->index == VFIO_PCI_MSIX_IRQ_INDEX)
		replace_vectors_wait(interrupts, message, set->start, set->count);
	else if (action == VFIO_IRQ_SET_ACTION_TRIGGER)
		replace_intx(interrupts, take_fd(message, 0));
	else if (action == VFIO_IRQ_SET_ACTION_UNMASK)
		return replace_unmask(interrupts, take_fd(message, 0), err);
	else
		return error_set(err, -ENOTSUP, "INTx cannot be masked through an eventfd");
	return 0;
}

static int act(struct interrupts *interrupts, const struct vfio_user_message *message,
	       uint32_t action, struct error *err)
{
	const struct vfio_user_irq_set *set = &message->irq_set;
	const char *chosen =
		set->flags & VFIO_IRQ_SET_DATA_BOOL ? message->bytes + sizeof(*set) : NULL;

	if (chosen && message->size < sizeof(*set) + set->count)
		return error_set(err, -EINVAL, "it has too few truth values");
	for (unsigned i = 0; i < set->count; i++) {
		if (chosen && !chosen[i])
			continue;
		if (action != VFIO_IRQ_SET_ACTION_TRIGGER)
			interrupts->intx_masked = action == VFIO_IRQ_SET_ACTION_MASK;
		else if (set->index == VFIO_PCI_INTX_IRQ_INDEX)
			peer_event_signal(interrupts->intx_fd);
		else
			peer_event_signal(interrupts->vector_fds[set->start + i]);
	}
	return 0;
}

static void disable_all_wait(struct vfio_user_client *client, struct vfio_user_message *message)
{
	if (message->irq_set.index == VFIO_PCI_MSIX_IRQ_INDEX) {
		replace_vectors_wait(&client->interrupts, message, 0, client->server->vector_count);
	} else if (message->irq_set.index == VFIO_PCI_INTX_IRQ_INDEX) {
		replace_intx(&client->interrupts, -1);
		replace_unmask(&client->interrupts, -1, NULL);
	}
}

int vfio_user_set_irqs_wait(struct vfio_user_client *client, struct vfio_user_message *message,
			    struct error *err)
{
	const struct vfio_user_irq_set *set = &message->irq_set;
	uint32_t data = set->flags & VFIO_IRQ_SET_DATA_TYPE_MASK;
	uint32_t action = set->flags & VFIO_IRQ_SET_ACTION_TYPE_MASK;
	bool triggers = action == VFIO_IRQ_SET_ACTION_TRIGGER;
	int rc = 0;

	if (!is_power_of_two(data) || !is_power_of_two(action) ||
	    (message->fd_count && data != VFIO_IRQ_SET_DATA_EVENTFD) ||
	    (!triggers && set->index != VFIO_PCI_INTX_IRQ_INDEX))
		return error_set(err, -EINVAL, "flags %#x do not suit interrupts of kind %u",
				 set->flags, set->index);
	if (set->index >= VFIO_PCI_NUM_IRQS ||
	    !range_fits(set->start, set->count, irq_count(client->server, set->index)))
		return error_set(err, -EINVAL, "there are not %u interrupts of kind %u from %u on",
				 set->count, set->index, set->start);

	if (!set->count && triggers && data == VFIO_IRQ_SET_DATA_NONE)
		disable_all_wait(client, message);
	else if (set->count && data == VFIO_IRQ_SET_DATA_EVENTFD)
		rc = set_eventfds_wait(&client->interrupts, message, action, err);
	else
		rc = act(&client->interrupts, message, action, err);
	vfio_user_review_intx(client);
	return rc;
}

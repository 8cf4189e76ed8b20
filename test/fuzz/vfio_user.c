/* A client that sends any message, with descriptors, to an NVMe controller's socket. */
#include "support/fuzz.h"

#include <penstock/vfio_user_wire.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define NQN "\"nqn\":\"nqn.2024-01.org.example:f\""
#define PATIENCE_US 20000000
#define MEMORY_SIZE 65536

struct command {
	struct vfio_user_header header;
	uint32_t words[16];
};

/* A valid payload of each command, for an input to stray from. */
static const struct example {
	uint16_t command, word_count;
	enum { NO_FD, MEMORY_FD, EVENT_FD } fd;
	uint32_t words[8];
} examples[] = {
	{VFIO_USER_VERSION, 2, NO_FD, {0, '{' | '}' << 8}},
	{VFIO_USER_DMA_MAP, 8, MEMORY_FD, {32, 3, 0, 0, 0, 0, MEMORY_SIZE}},
	{VFIO_USER_DMA_UNMAP, 6, NO_FD, {24, 0, 0, 0, MEMORY_SIZE}},
	{VFIO_USER_GET_INFO, 4, NO_FD, {16}},
	{VFIO_USER_GET_REGION_INFO, 8, NO_FD, {64}},
	{VFIO_USER_GET_IRQ_INFO, 4, NO_FD, {16}},
	{VFIO_USER_SET_IRQS, 5, EVENT_FD, {20, 0x24, 2, 0, 1}},
	{VFIO_USER_SET_IRQS, 5, EVENT_FD, {20, 0x14, 0, 0, 1}},
	{VFIO_USER_SET_IRQS, 6, NO_FD, {24, 0x22, 0, 0, 1, 1}},
	{VFIO_USER_REGION_READ, 4, NO_FD, {252, 0, 7, 4}},
	{VFIO_USER_REGION_READ, 4, NO_FD, {4092, 0, 4, 4}},
	{VFIO_USER_REGION_WRITE, 5, NO_FD, {0x68, 0, 7, 4, 0x8000}},
	{VFIO_USER_REGION_WRITE, 5, NO_FD, {4092, 0, 4, 4}},
	{VFIO_USER_REGION_WRITE, 5, NO_FD, {0x24, 0, 0, 4, 0x30003}},
	{VFIO_USER_REGION_WRITE, 5, NO_FD, {0x14, 0, 0, 4, 0x460001}},
	{VFIO_USER_REGION_WRITE, 5, NO_FD, {0x1000, 0, 0, 4, 1}},
	{VFIO_USER_RESET, 0, NO_FD, {0}},
};

static struct sockaddr_un address = {.sun_family = AF_UNIX};

void fuzz_setup_wait(void)
{
	AUTO_FREE char *listener = string_printf(
		"{" NQN ",\"listen_address\":{\"trtype\":\"VFIOUSER\",\"traddr\":\"%s\"}}",
		fuzz_folder());

	fuzz_rpc_wait("nvmf_create_transport",
		      "{\"trtype\":\"VFIOUSER\",\"disable_mappable_bar0\":false}");
	fuzz_rpc_wait("nvmf_create_subsystem", "{" NQN "}");
	fuzz_rpc_wait("nvmf_subsystem_add_listener", listener);
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/" VFIO_USER_SOCKET_NAME,
		 fuzz_folder());
}

static int send_wait(int fd, const struct example *example, const int *fds,
		     struct fuzz_input *input)
{
	size_t size = sizeof(struct vfio_user_header) + example->word_count * sizeof(uint32_t);
	struct command message = {.header.command = fuzz_mostly(input, example->command)};

	message.header.size = fuzz_mostly(input, size);
	message.header.flags = fuzz_mostly(input, 0);
	for (unsigned i = 0; i < example->word_count; i++)
		message.words[i] = fuzz_mostly(input, example->words[i]);

	unsigned kind = fuzz_mostly(input, example->fd) % 3;

	return socket_send_wait(fd, &message, MIN(MAX(message.header.size, size), sizeof(message)),
				&fds[kind], kind != NO_FD, PATIENCE_US);
}

/* The server must come to the end of every conversation. */
void fuzz_one_wait(struct fuzz_input *input)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	int fds[] = {-1, memfd_create("client", MFD_CLOEXEC), eventfd(0, EFD_CLOEXEC)};
	char replies[16384];

	FUZZ_CHECK(!ftruncate(fds[MEMORY_FD], MEMORY_SIZE));
	FUZZ_CHECK(!connect(fd, (struct sockaddr *)&address, sizeof(address)));

	int rc = send_wait(fd, &examples[0], fds, input);

	for (unsigned count = 0; !rc && input->size && count < 24; count++) {
		rc = send_wait(fd, &examples[fuzz_below(input, ARRAY_SIZE(examples))], fds, input);
		fiber_yield_wait();
	}
	shutdown(fd, SHUT_WR);
	do
		FUZZ_CHECK(fd_wait(fd, POLLIN, PATIENCE_US) > 0);
	while (read(fd, replies, sizeof(replies)) > 0);
	close_fd(&fd);
	close_fd(&fds[MEMORY_FD]);
	close_fd(&fds[EVENT_FD]);
}

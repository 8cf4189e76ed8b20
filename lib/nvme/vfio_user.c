/*
 * The transport for a controller that another process serves over vfio-user. Its address is the
 * folder of its socket.
 *
 * The server reaches only the memory that `alloc` puts in files for it, so all data is copied, and
 * it never sees a guest's memory. A server that breaks the protocol or stops answering is hung up
 * on, which to the driver is a controller that has been pulled out.
 */
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/pci_regs.h>
#include <penstock/env.h>
#include <penstock/nvme_spec.h>
#include <penstock/nvme_transport.h>
#include <penstock/take_over.h>
#include <penstock/vfio_user_wire.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/vfs.h>
#include <unistd.h>

#define GREETING_TIMEOUT_S 5 /* a server that has a client leaves the next one waiting */
#define REPLY_TIMEOUT_S 60   /* a reset waits for the server's own devices */
#define FIRST_IOVA (4 * GiB)
#define IOVA_ALIGNMENT (2 * MiB)
#define MAX_PAYLOAD 1024
#define MAX_CAPABILITIES 48 /* all that fit, so a longer list has a loop */

struct vfio_user_link {
	struct nvme_link link;
	int fd;
	uint16_t next_id;
	uint64_t next_iova;
	int doorbells_fd; /* or -1 */
	uint64_t doorbells_offset;
};

struct call {
	struct vfio_user_header header;
	union {
		struct vfio_user_version version;
		struct vfio_user_dma_map map;
		struct vfio_user_dma_unmap unmap;
		struct vfio_user_sparse_region region;
		struct vfio_user_irq_set irq_set;
		struct {
			struct vfio_user_access access;
			uint32_t value;
		};
		char bytes[MAX_PAYLOAD];
	};
};

union rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int))];
};

#define ACCESS_SIZE (sizeof(struct vfio_user_access) + sizeof(uint32_t))

static struct vfio_user_link *link_of(struct nvme_link *link)
{
	return container_of(link, struct vfio_user_link, link);
}

static int hang_up(const struct vfio_user_link *link, int status)
{
	shutdown(link->fd, SHUT_RDWR);
	return status == -EAGAIN ? -ETIMEDOUT : status;
}

/* A message this small goes whole or not at all, so threads need no lock between them. */
static int send_message(const struct vfio_user_link *link, struct vfio_user_header *header, int fd,
			int flags)
{
	union rights rights = {.header = {CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS}};
	struct msghdr message = {.msg_iov = &(struct iovec){header, header->size}, .msg_iovlen = 1};
	ssize_t count;

	if (fd >= 0) {
		memcpy(rights.space + CMSG_LEN(0), &fd, sizeof(fd));
		message.msg_control = &rights;
		message.msg_controllen = sizeof(rights);
	}
	count = TEMP_FAILURE_RETRY(sendmsg(link->fd, &message, flags | MSG_NOSIGNAL));
	return count < 0 ? -errno : count == header->size ? 0 : -EPROTO;
}

/* Keeps the first descriptor that arrives, where `fd` is not NULL. */
static int receive(const struct vfio_user_link *link, void *to, size_t length, int *fd)
{
	for (size_t done = 0; done < length;) {
		union rights rights;
		struct msghdr message = {
			.msg_iov = &(struct iovec){(char *)to + done, length - done},
			.msg_iovlen = 1,
			.msg_control = &rights,
			.msg_controllen = fd && *fd < 0 ? CMSG_LEN(sizeof(int)) : 0,
		};
		ssize_t count = TEMP_FAILURE_RETRY(recvmsg(link->fd, &message, MSG_CMSG_CLOEXEC));

		if (count <= 0)
			return count ? -errno : -ECONNRESET;
		if (fd && CMSG_FIRSTHDR(&message))
			memcpy(fd, rights.space + CMSG_LEN(0), sizeof(*fd));
		done += count;
	}
	return 0;
}

/* The reply takes the place of the command. Returns the size of its payload, or an error. */
static int run(struct vfio_user_link *link, enum vfio_user_command command, struct call *call,
	       size_t size, int fd, int *reply_fd)
{
	struct vfio_user_header *header = &call->header;
	uint16_t id = link->next_id++;

	*header = (struct vfio_user_header){id, command, sizeof(*header) + size, 0, 0};

	int status = send_message(link, header, fd, 0)
			     ?: receive(link, header, sizeof(*header), reply_fd);

	if (status)
		return hang_up(link, status);
	size = header->size - sizeof(*header);
	if (size > sizeof(call->bytes) || header->id != id || header->command != command ||
	    (header->flags & VFIO_USER_TYPE_MASK) != VFIO_USER_TYPE_REPLY)
		return hang_up(link, -EPROTO);
	status = receive(link, call->bytes, size, reply_fd);
	if (status)
		return hang_up(link, status);
	if (header->flags & VFIO_USER_ERROR)
		return header->error && header->error < 256 ? -(int)header->error : -EIO;
	return (int)size;
}

static uint32_t read_region(struct vfio_user_link *link, uint32_t region, uint32_t offset)
{
	struct call call = {.access = {offset, region, sizeof(call.value)}};
	int size = run(link, VFIO_USER_REGION_READ, &call, sizeof(call.access), -1, NULL);

	return size == ACCESS_SIZE ? call.value : UINT32_MAX;
}

static void write_region(struct vfio_user_link *link, uint32_t region, uint32_t offset,
			 uint32_t value, uint32_t size)
{
	struct call call = {.access = {offset, region, size}, .value = value};

	run(link, VFIO_USER_REGION_WRITE, &call, sizeof(call.access) + size, -1, NULL);
}

static uint32_t vfio_user_read32(struct nvme_link *link, uint32_t offset)
{
	return read_region(link_of(link), VFIO_PCI_BAR0_REGION_INDEX, offset);
}

static void vfio_user_write32(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	write_region(link_of(link), VFIO_PCI_BAR0_REGION_INDEX, offset, value, sizeof(value));
}

static bool vfio_user_ring(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	struct {
		struct vfio_user_header header;
		struct vfio_user_access access;
		uint32_t value;
	} message = {
		.header.command = VFIO_USER_REGION_WRITE,
		.header.size = sizeof(message.header) + ACCESS_SIZE,
		.header.flags = VFIO_USER_NO_REPLY,
		.access = {offset, VFIO_PCI_BAR0_REGION_INDEX, sizeof(value)},
		.value = value,
	};

	return !send_message(link_of(link), &message.header, -1, MSG_DONTWAIT);
}

static void set_timeout(const struct vfio_user_link *link, time_t seconds)
{
	struct timeval timeout = {.tv_sec = seconds};

	setsockopt(link->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	setsockopt(link->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
}

static int connect_to(struct vfio_user_link *link, struct error *err)
{
	AUTO_FREE char *path = string_printf("%s/" VFIO_USER_SOCKET_NAME, link->link.address);
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	if (strlen(path) >= sizeof(address.sun_path))
		return error_set(err, -ENAMETOOLONG, "socket path %.300s is too long", path);
	memcpy(address.sun_path, path, strlen(path) + 1);
	link->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	link->link.removal_fd = epoll_create1(EPOLL_CLOEXEC);
	if (link->fd < 0 || link->link.removal_fd < 0)
		return error_set(err, -errno, "cannot create a socket for %s: %m", path);
	set_timeout(link, GREETING_TIMEOUT_S);
	if (connect(link->fd, (struct sockaddr *)&address, sizeof(address)) ||
	    epoll_ctl(link->link.removal_fd, EPOLL_CTL_ADD, link->fd,
		      &(struct epoll_event){.events = EPOLLRDHUP}))
		return error_set(err, -errno,
				 "cannot connect to %s: %m; is a target listening there?", path);
	return 0;
}

static int greet(struct vfio_user_link *link, struct error *err)
{
	static const char capabilities[] = "{\"capabilities\":{\"max_msg_fds\":1}}";
	struct call call = {.version = {VFIO_USER_MAJOR, VFIO_USER_MINOR}};

	memcpy(call.bytes + sizeof(call.version), capabilities, sizeof(capabilities));

	int size = run(link, VFIO_USER_VERSION, &call, sizeof(call.version) + sizeof(capabilities),
		       -1, NULL);

	if (size >= 0 &&
	    (size < (int)sizeof(call.version) || call.version.major != VFIO_USER_MAJOR))
		size = -EPROTO;
	if (size < 0)
		return error_set(err, size, "no vfio-user server answers in %s: %s%s",
				 link->link.address, strerror(-size),
				 size == -ETIMEDOUT ? "; it may be serving another client" : "");
	set_timeout(link, REPLY_TIMEOUT_S);
	if (read_region(link, VFIO_PCI_CONFIG_REGION_INDEX, PCI_CLASS_REVISION) >> 8 !=
	    NVME_PCI_CLASS)
		return error_set(err, -ENODEV, "the device in %s is not an NVMe controller",
				 link->link.address);
	return 0;
}

static void enable_function(struct vfio_user_link *link)
{
	write_region(link, VFIO_PCI_CONFIG_REGION_INDEX, PCI_COMMAND,
		     PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE,
		     sizeof(uint16_t));
}

/* A store to any other file can bring SIGBUS, or wait for its file system, as the server likes. */
static bool is_sealed_memory(int fd)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct statfs system;

	return seals >= 0 && seals & F_SEAL_SHRINK && !fstatfs(fd, &system) &&
	       system.f_type == TMPFS_MAGIC;
}

static bool offers_doorbells(const struct vfio_user_sparse_region *region, int size, int fd)
{
	struct stat file;

	return size >= (int)sizeof(*region) && region->info.flags & VFIO_REGION_INFO_FLAG_MMAP &&
	       region->info.cap_offset == sizeof(region->info) &&
	       region->capability.id == VFIO_REGION_INFO_CAP_SPARSE_MMAP && region->area_count &&
	       region->area.offset == NVME_REG_DOORBELLS &&
	       region->area.size >= NVME_MIN_PAGE_SIZE && is_sealed_memory(fd) &&
	       !fstat(fd, &file) &&
	       range_fits(region->info.offset, NVME_REG_DOORBELLS + NVME_MIN_PAGE_SIZE,
			  file.st_size);
}

static void *map_shared(int fd, uint64_t offset, size_t size)
{
	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);

	return data == MAP_FAILED ? NULL : data;
}

static void map_doorbells(struct vfio_user_link *link)
{
	link->link.doorbells =
		map_shared(link->doorbells_fd, link->doorbells_offset, NVME_MIN_PAGE_SIZE);
	link->link.doorbells_size = link->link.doorbells ? NVME_MIN_PAGE_SIZE : 0;
}

/* Where the server does not offer a page that is safe, doorbells go by messages. */
static void ask_for_doorbells(struct vfio_user_link *link)
{
	struct call call = {
		.region.info = {.argsz = MAX_PAYLOAD, .index = VFIO_PCI_BAR0_REGION_INDEX}};
	int size = run(link, VFIO_USER_GET_REGION_INFO, &call, sizeof(call.region.info), -1,
		       &link->doorbells_fd);

	link->doorbells_offset = call.region.info.offset + NVME_REG_DOORBELLS;
	if (offers_doorbells(&call.region, size, link->doorbells_fd))
		map_doorbells(link);
	if (!link->link.doorbells)
		close_fd(&link->doorbells_fd);
}

static void vfio_user_close(struct nvme_link *link)
{
	if (link->doorbells)
		munmap(link->doorbells, link->doorbells_size);
	close_fd(&link->removal_fd);
	close_fd(&link_of(link)->doorbells_fd);
	close_fd(&link_of(link)->fd);
	free((char *)link->address);
	free(link_of(link));
}

static struct vfio_user_link *create_link(const char *address)
{
	struct vfio_user_link *link = zalloc(sizeof(*link));

	*link = (struct vfio_user_link){
		.link = {.address = string_copy(address),
			 .numa_node = ENV_ANY_NODE,
			 .removal_fd = -1,
			 .error_fd = -1},
		.fd = -1,
		.doorbells_fd = -1,
		.next_iova = FIRST_IOVA,
	};
	return link;
}

static int vfio_user_open(const char *address, struct nvme_link **opened, struct error *err)
{
	struct vfio_user_link *link = create_link(address);
	int status = connect_to(link, err) ?: greet(link, err);

	if (status) {
		vfio_user_close(&link->link);
		return status;
	}
	enable_function(link);
	ask_for_doorbells(link);
	*opened = &link->link;
	return 0;
}

/* The seals keep the server from pulling the pages out from under us. */
static int vfio_user_alloc(struct nvme_link *nvme, size_t size, enum dma_layout layout,
			   struct dma_buffer *buffer, struct error *err)
{
	struct vfio_user_link *link = link_of(nvme);
	struct call call = {
		.map = {sizeof(call.map), VFIO_USER_DMA_READ_WRITE, 0, link->next_iova, size}};
	int fd = memfd_create("nvme", MFD_CLOEXEC | MFD_ALLOW_SEALING), status;
	void *data = NULL;

	(void)layout;
	if (fd >= 0 && !ftruncate(fd, (off_t)size) &&
	    !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		data = map_shared(fd, 0, size);
	status = !data ? -errno : run(link, VFIO_USER_DMA_MAP, &call, sizeof(call.map), fd, NULL);
	if (status < 0) {
		close_fd(&fd);
		if (data)
			munmap(data, size);
		return error_set(err, status, "cannot share %zu KiB with the server: %s",
				 size / 1024, strerror(-status));
	}
	*buffer =
		(struct dma_buffer){.data = data, .iova = link->next_iova, .size = size, .fd = fd};
	link->next_iova += round_up(size, IOVA_ALIGNMENT);
	return 0;
}

static void vfio_user_free(struct nvme_link *link, struct dma_buffer *buffer)
{
	struct call call = {.unmap = {sizeof(call.unmap), 0, buffer->iova, buffer->size}};

	run(link_of(link), VFIO_USER_DMA_UNMAP, &call, sizeof(call.unmap), -1, NULL);
	munmap(buffer->data, buffer->size);
	close(buffer->fd);
}

/* Returns how many vectors it has. */
static unsigned enable_msix(struct vfio_user_link *link)
{
	uint8_t at = read_region(link, VFIO_PCI_CONFIG_REGION_INDEX, PCI_CAPABILITY_LIST);

	for (unsigned i = 0; i < MAX_CAPABILITIES && at >= PCI_STD_HEADER_SIZEOF; i++) {
		uint32_t head = read_region(link, VFIO_PCI_CONFIG_REGION_INDEX, at &= ~3);
		uint16_t flags = head >> 16;

		if ((uint8_t)head == PCI_CAP_ID_MSIX) {
			write_region(link, VFIO_PCI_CONFIG_REGION_INDEX, at + PCI_MSIX_FLAGS,
				     (flags | PCI_MSIX_FLAGS_ENABLE) & ~PCI_MSIX_FLAGS_MASKALL,
				     sizeof(flags));
			return (flags & PCI_MSIX_FLAGS_QSIZE) + 1;
		}
		at = head >> 8;
	}
	return 0;
}

/* We never read these descriptors or write to them, so the server cannot make us wait on one. */
static unsigned vfio_user_connect_interrupts(struct nvme_link *link, const int *fds, unsigned count)
{
	unsigned offered = enable_msix(link_of(link));

	for (unsigned vector = 0; vector < count; vector++) {
		struct call call = {
			.irq_set = {sizeof(call.irq_set),
				    VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
				    VFIO_PCI_MSIX_IRQ_INDEX, vector, 1}};

		if (vector == offered ||
		    (fds[vector] >= 0 && run(link_of(link), VFIO_USER_SET_IRQS, &call,
					     sizeof(call.irq_set), fds[vector], NULL) < 0))
			return vector;
	}
	return count;
}

static int vfio_user_reset(struct nvme_link *link)
{
	struct call call;
	int status = run(link_of(link), VFIO_USER_RESET, &call, 0, -1, NULL);

	if (status < 0)
		return hang_up(link_of(link), status);
	enable_function(link_of(link));
	return 0;
}

/* A server that will not reset is hung up on, and nothing reads the shared memory after that. */
static void vfio_user_isolate(struct nvme_link *link)
{
	vfio_user_reset(link);
}

/* A take-over. The connection passes, so the server notices nothing. */

static const struct take_over_field link_fields[] = {
	TAKE_OVER_FIELD("next_id", struct vfio_user_link, next_id),
	TAKE_OVER_FIELD("next_iova", struct vfio_user_link, next_iova),
	TAKE_OVER_FIELD("doorbells_offset", struct vfio_user_link, doorbells_offset),
	{0},
};

static const struct take_over_field buffer_fields[] = {
	TAKE_OVER_FIELD("iova", struct dma_buffer, iova),
	TAKE_OVER_FIELD("size", struct dma_buffer, size),
	{0},
};

static json_t *vfio_user_save(const struct nvme_link *nvme)
{
	const struct vfio_user_link *link = container_of(nvme, struct vfio_user_link, link);

	return take_over_save_fields(link_fields, link,
				     json_pack("{ss so so so}", "address", nvme->address, "socket",
					       take_over_give_fd(link->fd), "removal",
					       take_over_give_fd(nvme->removal_fd), "doorbells",
					       take_over_give_fd(link->doorbells_fd)));
}

static bool vfio_user_loops_back(const struct nvme_link *nvme)
{
	return listeners_have_other_end(container_of(nvme, struct vfio_user_link, link)->fd);
}

static int vfio_user_adopt(const json_t *state, struct nvme_link **adopted, struct error *err)
{
	struct vfio_user_link *link =
		create_link(json_string_value(json_object_get(state, "address")) ?: "");

	*adopted = &link->link;
	take_over_adopt_fields(link_fields, link, state);
	link->fd = take_over_fd(json_object_get(state, "socket"));
	link->link.removal_fd = take_over_fd(json_object_get(state, "removal"));
	link->doorbells_fd = take_over_fd(json_object_get(state, "doorbells"));
	if (link->doorbells_fd >= 0)
		map_doorbells(link);
	if (link->fd < 0 || (link->doorbells_fd >= 0 && !link->link.doorbells))
		return error_set(err, -EINVAL, "its connection or its doorbells have not come");
	return 0;
}

static json_t *vfio_user_save_buffer(const struct dma_buffer *buffer)
{
	return take_over_save_fields(buffer_fields, buffer,
				     json_pack("{so}", "fd", take_over_give_fd(buffer->fd)));
}

static int vfio_user_adopt_buffer(const json_t *state, struct dma_buffer *buffer, struct error *err)
{
	take_over_adopt_fields(buffer_fields, buffer, state);
	buffer->fd = take_over_fd(json_object_get(state, "fd"));
	buffer->data = map_shared(buffer->fd, 0, buffer->size);
	return buffer->data ? 0 : error_set(err, -errno, "cannot map its queues and buffers: %m");
}

NVME_TRANSPORT(vfio_user, .name = "VFIOUSER", .open = vfio_user_open, .close = vfio_user_close,
	       .read32 = vfio_user_read32, .write32 = vfio_user_write32, .ring = vfio_user_ring,
	       .alloc = vfio_user_alloc, .free = vfio_user_free,
	       .connect_interrupts = vfio_user_connect_interrupts, .isolate = vfio_user_isolate,
	       .reset = vfio_user_reset, .save = vfio_user_save, .adopt = vfio_user_adopt,
	       .loops_back = vfio_user_loops_back, .save_buffer = vfio_user_save_buffer,
	       .adopt_buffer = vfio_user_adopt_buffer);

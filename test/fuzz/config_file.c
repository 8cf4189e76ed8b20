/* A configuration file of any bytes. It is parsed, or refused with a message. */
#include "lib/rpc/internal.h"
#include "support/fuzz.h"

#include <fcntl.h>
#include <unistd.h>

void fuzz_one_wait(struct fuzz_input *input)
{
	AUTO_FREE char *path = string_printf("%s/config.json", fuzz_folder());
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	json_auto_t *document = NULL;
	struct error err = {0};

	FUZZ_CHECK(fd >= 0 && write(fd, input->data, input->size) == (ssize_t)input->size);
	close(fd);
	if (rpc_config_parse(path, &document, &err))
		FUZZ_CHECK(err.message[0] && !document);
	unlink(path);
}

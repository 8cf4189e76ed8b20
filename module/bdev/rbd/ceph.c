/* Loading librbd, which brings librados with it. */
#include "ceph.h"

#include <dlfcn.h>
#include <pthread.h>

#define LIBRARY "librbd.so.1"

struct ceph_functions ceph;

static int load(struct error *err)
{
#define CEPH_SYMBOL(name) {#name, (void **)&ceph.name},
	static const struct {
		const char *name;
		void **pointer;
	} symbols[] = {CEPH_FUNCTIONS(CEPH_SYMBOL)};
	void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);

	if (!library)
		return error_set(err, -ENOENT, "%s; install the package librbd1", dlerror());
	for (size_t i = 0; i < ARRAY_SIZE(symbols); i++) {
		*symbols[i].pointer = dlsym(library, symbols[i].name);
		if (!*symbols[i].pointer)
			return error_set(err, -ENOSYS,
					 LIBRARY " lacks %s; Ceph 16 or later is needed",
					 symbols[i].name);
	}
	return 0;
}

int ceph_load(struct error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static bool loaded;

	pthread_mutex_lock(&lock);

	int rc = loaded ? 0 : load(err);

	loaded = !rc;
	pthread_mutex_unlock(&lock);
	return rc;
}

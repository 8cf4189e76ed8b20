/* The reference: what keeps an object of the control thread's in being across a wait. */
#include <penstock/control.h>

void ref_hold(struct ref *ref)
{
	ASSERT_CONTROL_THREAD();
	ref->holders++;
}

bool ref_release(struct ref *ref)
{
	ASSERT_CONTROL_THREAD();
	assert(ref->holders);
	if (--ref->holders)
		return false;
	condition_broadcast(&ref->released);
	return true;
}

void ref_lock_wait(struct ref *ref)
{
	ref_hold(ref);
	mutex_lock_wait(&ref->lock);
}

bool ref_unlock(struct ref *ref)
{
	mutex_unlock(&ref->lock);
	return ref_release(ref);
}

bool ref_retire(struct ref *ref)
{
	bool was_going = ref->going;

	ASSERT_CONTROL_THREAD();
	ref->going = true;
	return !was_going;
}

void ref_drain_wait(struct ref *ref)
{
	assert(ref->going);
	while (ref->holders)
		condition_wait(&ref->released, WAIT_FOREVER);
}

/* Intrusive, circular, doubly linked lists. A node that is in no list is all zeros. */
#pragma once

#include <penstock/util.h>

struct list {
	struct list *next, *prev;
};

#define LIST_INIT(head)          \
	{                        \
		&(head), &(head) \
	}

static inline void list_init(struct list *head)
{
	head->next = head->prev = head;
}

static inline bool list_is_empty(const struct list *head)
{
	return head->next == head;
}

static inline bool list_is_linked(const struct list *node)
{
	return node->next != NULL;
}

static inline void list_insert_after(struct list *place, struct list *node)
{
	*node = (struct list){place->next, place};
	place->next->prev = node;
	place->next = node;
}

static inline void list_append(struct list *head, struct list *node)
{
	list_insert_after(head->prev, node);
}

/* Does nothing to a node that is in no list. */
static inline void list_remove(struct list *node)
{
	if (!list_is_linked(node))
		return;
	node->prev->next = node->next;
	node->next->prev = node->prev;
	*node = (struct list){0};
}

/* The first object of a list, or NULL. */
#define list_first(head, type, member) \
	(list_is_empty(head) ? NULL : container_of((head)->next, type, member))

#define list_object(node, item, member) container_of(node, typeof(*(item)), member)

/* At the end `item` is no object, and may not be aligned as one, so no member of it is named. */
#define list_for_each(item, head, member)                                                      \
	for ((item) = list_object((head)->next, item, member);                                 \
	     (const char *)(item) + offsetof(typeof(*(item)), member) != (const char *)(head); \
	     (item) = list_object((item)->member.next, item, member))

/* The body may remove `item`, but no other. */
#define list_for_each_safe(item, head, member)                               \
	for (struct list *node_ = (head)->next, *next_ = node_->next;        \
	     node_ != (head) && ((item) = list_object(node_, item, member)); \
	     node_ = next_, next_ = node_->next)

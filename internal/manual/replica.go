package manual

import (
	"cmp"
	"context"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// Replica is a store that holds a copy of the table: a text for each bucket, and an index of their digests.
type Replica interface {
	Read(ctx context.Context, name string) (string, error)
	Update(ctx context.Context, name string, change func(string) string) error
}

const (
	indexName = "manual"

	// pollInterval leaves time for a second round within the 2 s that are promised.
	pollInterval = 500 * time.Millisecond

	parallelBuckets = 8

	// sampledBuckets is how many texts each sync reads although the index agrees.
	sampledBuckets = 4
)

var emptyIndex = strings.Repeat(emptyDigest, bucketCount)

func (t *Table) load() {
	_ = t.exchange(context.Background(), t.local) // memory does not fail
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.Store(t.counts.contents())
}

// Sync merges the table with a replica, in both directions. If they agree it only reads.
func (t *Table) Sync(ctx context.Context, replica Replica) error {
	t.Contents()
	return t.exchange(ctx, replica)
}

func (t *Table) exchange(ctx context.Context, replica Replica) error {
	t.mu.Lock()
	t.expire()
	t.mu.Unlock()
	index, err := replica.Read(ctx, indexName)
	if err != nil {
		return err
	}
	if index = validIndex(index); !t.holdsSample(ctx, replica, index) {
		index = emptyIndex
	}
	var merges errgroup.Group
	var digests []string // of the buckets that were merged, and otherwise ""
	merges.SetLimit(parallelBuckets)
	for number := range t.buckets {
		if t.buckets[number].Load().digest == digestIn(index, number) {
			continue
		}
		if digests == nil {
			digests = make([]string, bucketCount)
		}
		merges.Go(func() (err error) {
			digests[number], err = t.merge(ctx, replica, number)
			return err
		})
	}
	if digests == nil {
		return nil
	}
	err = merges.Wait()
	return cmp.Or(err, updateIndex(ctx, replica, digests))
}

func bucketName(number int) string { return indexName + ":" + strconv.Itoa(number) }

// holdsSample reports whether a replica has some of the texts that its index promises. Redis evicts those before the index.
func (t *Table) holdsSample(ctx context.Context, replica Replica, index string) bool {
	sampled := 0
	for _, number := range rand.Perm(bucketCount) {
		if b := t.buckets[number].Load(); b != emptyBucket && b.digest == digestIn(index, number) {
			if text, err := replica.Read(ctx, bucketName(number)); text == "" && err == nil {
				return false
			}
			if sampled++; sampled == sampledBuckets {
				break
			}
		}
	}
	return true
}

func digestIn(index string, number int) string {
	return index[number*len(emptyDigest):][:len(emptyDigest)]
}

func validIndex(index string) string {
	if len(index) != len(emptyIndex) {
		return emptyIndex
	}
	return index
}

// merge returns the digest of what it has stored.
func (t *Table) merge(ctx context.Context, replica Replica, number int) (digest string, _ error) {
	err := replica.Update(ctx, bucketName(number), func(stored string) string {
		t.mu.Lock()
		defer t.mu.Unlock()
		b := t.buckets[number].Load()
		if stored != "" && stored != b.text {
			b = t.replace(number, b.with(stored, number))
		}
		digest = b.digest
		return b.text
	})
	if err != nil {
		return "", err
	}
	return digest, nil
}

// updateIndex may overwrite a later digest. The node that wrote that one then finds a difference, and mends it.
func updateIndex(ctx context.Context, replica Replica, digests []string) error {
	err := replica.Update(ctx, indexName, func(stored string) string {
		index := []byte(validIndex(stored))
		for number, digest := range digests {
			copy(index[number*len(emptyDigest):], digest)
		}
		return string(index)
	})
	if saver, ok := replica.(interface{ Save() }); ok {
		saver.Save()
	}
	return err
}

// Follow syncs with a replica until ctx ends, and tells a function of each failure.
func (t *Table) Follow(ctx context.Context, replica Replica, onError func(error)) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		if err := t.Sync(ctx, replica); err != nil && ctx.Err() == nil {
			onError(err)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

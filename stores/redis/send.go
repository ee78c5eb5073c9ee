package redis

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// send runs a batch in one round trip, and sees to it that each request is finished.
func (l *lane) send(batch []*request) {
	if batch = l.sendable(batch); len(batch) == 0 {
		return
	}
	ctx, cancel := until(context.Background(), lastDeadline(batch))
	defer cancel()

	if l.store.cluster == nil || len(batch) == 1 {
		cmd := l.store.command(batch, false)
		cmd.SetErr(l.client.Process(ctx, cmd))
		l.conclude(batch, cmd)
		return
	}
	groups := groupByKey(batch)
	cmds := make([]scriptCmd, len(groups))
	pipeline := l.client.Pipeline()
	for i, group := range groups {
		cmds[i] = l.store.command(group, false)
		_ = pipeline.Process(ctx, cmds[i]) // this only queues
	}
	_, _ = pipeline.Exec(ctx) // each command has its own error
	for i, group := range groups {
		l.conclude(group, cmds[i])
	}
}

// sendable finishes the requests that must not be sent, and returns the others.
func (l *lane) sendable(batch []*request) []*request {
	if err := l.downError(); err != nil {
		finishAll(batch, err)
		return nil
	}
	// A call at the last moment would charge, and be given up before its answer.
	return stillWanted(batch, monotonic()+l.store.options.Timeout/10)
}

func lastDeadline(batch []*request) (last instant) {
	for _, r := range batch {
		last = max(last, r.deadline)
	}
	return last
}

// groupByKey splits a batch by client key, and so by Cluster slot. It keeps the order within each.
func groupByKey(batch []*request) [][]*request {
	groups := make([][]*request, 0, len(batch))
	positions := make(map[digest]int, len(batch))
	for i, r := range batch {
		if position, known := positions[r.claims[0].digest]; known {
			groups[position] = append(groups[position], r)
			continue
		}
		positions[r.claims[0].digest] = len(groups)
		groups = append(groups, batch[i:i+1:i+1])
	}
	return groups
}

func (l *lane) conclude(group []*request, cmd scriptCmd) {
	if !l.deliver(group, cmd) {
		go l.retry(group)
	}
}

// deliver finishes a call's requests. If the call surely did not run and
// another try may do better, it returns false instead.
func (l *lane) deliver(group []*request, cmd scriptCmd) bool {
	reply, err := cmd.Result()
	if err == nil {
		l.answered()
		err = decode(reply, group)
	}
	switch {
	case err == nil:
	case len(group) > 1 && (goredis.IsTryAgainError(err) || goredis.HasErrorPrefix(err, "UNDECIDED")):
		// Some key is on the move or cannot be read. The others need not share its fate.
		for i := range group {
			go l.retry(group[i : i+1 : i+1])
		}
		return true
	case isRedirect(err) && l.store.cluster == nil:
		err = errClusterNode
		l.suspect(err)
	case isRedirect(err) || goredis.HasErrorPrefix(err, "NOSCRIPT"):
		return false
	case isNotReady(err):
		l.suspect(nil)
		return false
	case isTimeout(err):
		err = fmt.Errorf("%w: %v", errTimeout, err) //nolint:errorlint // the caller's context did not end
	default:
		l.suspect(err)
	}
	finishAll(group, err)
	return true
}

// retry sends a call that did not run again, for as long as its callers wait.
// It goes through the store's client, which follows Cluster redirections.
func (l *lane) retry(group []*request) {
	for pause := time.Duration(0); ; pause = min(2*pause+time.Millisecond, 20*time.Millisecond) {
		for _, r := range group {
			r.taken.Store(false)
		}
		time.Sleep(pause)
		if group = l.sendable(group); len(group) == 0 {
			return
		}
		l.store.retries.Add(1)
		ctx, cancel := until(context.Background(), lastDeadline(group))
		cmd := l.store.command(group, true)
		cmd.SetErr(l.store.client.Process(ctx, cmd))
		cancel()
		if l.deliver(group, cmd) {
			return
		}
	}
}

var errClusterNode = errors.New("the server is a Cluster node: set the cluster option")

// isRedirect reports whether a Cluster node turned a call away before running it.
func isRedirect(err error) bool {
	_, moved := goredis.IsMovedError(err)
	_, ask := goredis.IsAskError(err)
	return moved || ask || goredis.IsTryAgainError(err) || goredis.HasErrorPrefix(err, "CROSSSLOT")
}

// isNotReady reports whether a call did not run because of the server's state.
func isNotReady(err error) bool {
	if network, ok := errors.AsType[*net.OpError](err); ok {
		return network.Op == "dial"
	}
	return goredis.IsLoadingError(err) || goredis.IsReadOnlyError(err) || errors.Is(err, goredis.ErrPoolTimeout)
}

func isTimeout(err error) bool {
	network, ok := errors.AsType[net.Error](err)
	return ok && network.Timeout()
}

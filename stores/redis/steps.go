package redis

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// step is one call for those of a request's claims that have the same key.
type step struct {
	positions []int
	turn      turn
	checkOnly bool
}

// turn orders steps. Units that are given back later must not start a ban, so
// keys that can be banned go after those that cannot. Those that will or may
// well refuse go first, so that nothing is taken in vain.
type turn int

const (
	refusalTurn turn = iota
	tentativeTurn
	plainTurn
	banTurn
	dryRunTurn
)

func planSteps(claims []engine.Claim) (steps []step) {
	for position, c := range claims {
		at := slices.IndexFunc(steps, func(s step) bool { return claims[s.positions[0]].Key == c.Key })
		if at < 0 {
			at, steps = len(steps), append(steps, step{turn: dryRunTurn})
		}
		s := &steps[at]
		s.positions = append(s.positions, position)
		switch {
		case c.DryRun, s.turn == refusalTurn:
		case c.Need() > c.Burst:
			s.turn = refusalTurn
		case c.Policy.Ban() > 0 && !c.Tentative:
			s.turn = banTurn
		case c.Tentative && s.turn != banTurn:
			s.turn = tentativeTurn
		case s.turn == dryRunTurn:
			s.turn = plainTurn
		}
	}
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.turn, b.turn) })

	// Only one of them can go last, so the others are checked before anything is taken.
	var checks []step
	for i, s := range steps {
		if i > 0 && s.turn == banTurn && steps[i-1].turn == banTurn {
			s.checkOnly = true
			checks = append(checks, s)
		}
	}
	return append(checks, steps...)
}

// takeByKey takes claims that may be on different shards, one key
// after another. If one refuses, the rest are only checked, and the earlier ones
// are given back. It returns what take does.
func (s *Store) takeByKey(ctx context.Context, deadline instant, claims []engine.Claim, decisions []engine.Decision) (steady time.Duration, failure error) {
	clear(decisions)
	steady = forever
	steps, refused := planSteps(claims), false
	for n, step := range steps {
		if decisions[step.positions[0]].Answered {
			continue // its check has refused
		}
		stepClaims, stepDecisions := make([]engine.Claim, len(step.positions)), make([]engine.Decision, len(step.positions))
		for i, position := range step.positions {
			stepClaims[i] = claims[position]
			// A dry run's refusal does not end the request, so it will be asked about again.
			stepClaims[i].Tentative = claims[position].Tentative || step.checkOnly && claims[position].DryRun
		}
		op := opTake
		if refused || step.checkOnly {
			op = opCheck
		}
		// A shard that stalls must leave time for the others.
		share := (deadline - monotonic()) / time.Duration(min(2, len(steps)-n))
		stepSteady, err := s.take(ctx, op, share, stepClaims, stepDecisions)
		if step.checkOnly && !engine.Refuses(stepClaims, stepDecisions) {
			continue
		}
		steady = min(steady, stepSteady)
		failure, refused = cmp.Or(err, failure), refused || engine.Refuses(stepClaims, stepDecisions)
		for i, position := range step.positions {
			decisions[position] = stepDecisions[i]
		}
	}
	if refused {
		s.limiter.GiveBack(claims, decisions, deadline-monotonic())
	}
	return steady, failure
}

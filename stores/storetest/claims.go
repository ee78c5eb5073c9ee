package storetest

import (
	"fmt"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

func testSeveralClaims(t *testing.T, open Open) {
	each(t, open, "all or none", all, func(b *bench) {
		wide := b.policy(engine.PolicyConfig{Name: "wide", Limit: 10, Window: time.Minute})
		narrow := b.policy(engine.PolicyConfig{Name: "narrow", Limit: 3, Window: time.Minute, Algorithm: engine.SlidingWindow{}})
		for i := range 4 {
			key, reversed := fmt.Sprint(i), i%2 == 1
			claims := []engine.Claim{wide.Claim(key, 1), narrow.Claim(key, 1)}
			if i >= 2 {
				claims[1].Key = "{another}" + key
			}
			if reversed {
				claims[0], claims[1] = claims[1], claims[0]
			}
			for n := range 5 {
				outcome, decisions := b.takeAll(claims...)
				want(b, "admitted", outcome == engine.Admitted, n < 3)
				want(b, "left of the wide limit", decisions[i%2].Remaining, int64(10-min(n+1, 3)))
			}
			want(b, "others admitted", b.count(wide.Claim(key, 1), 10), 7)
		}
	})

	each(t, open, "the most claims", all, func(b *bench) {
		p := b.policy(engine.PolicyConfig{Limit: 1, Window: time.Minute})
		claims := make([]engine.Claim, engine.MaxClaims)
		for i := range claims {
			claims[i] = p.Claim(fmt.Sprint(i), 1)
		}
		for _, wanted := range []engine.Outcome{engine.Admitted, engine.Refused} {
			outcome, _ := b.takeAll(claims...)
			want(b, "outcome", outcome, wanted)
		}
	})

	each(t, open, "a dry run has no veto", all, func(b *bench) {
		enforced := b.policy(engine.PolicyConfig{Name: "enforced", Limit: 4, Window: time.Minute}).Claim("key", 1)
		tight := b.policy(engine.PolicyConfig{Name: "tight", Limit: 2, Window: time.Minute}).Claim("key", 1)
		loose := b.policy(engine.PolicyConfig{Name: "loose", Limit: 9, Window: time.Minute}).Claim("other", 1)
		tight.DryRun, loose.DryRun = true, true
		for n := range 6 {
			outcome, decisions := b.takeAll(tight, enforced, loose)
			want(b, "admitted", outcome == engine.Admitted, n < 4)
			want(b, "the tight verdict", decisions[0].Allowed, n < 2)
		}
		want(b, "charged to the loose one", b.inspect(loose).Used, 4)
	})

	each(t, open, "policies keep apart", all, func(b *bench) {
		config := engine.PolicyConfig{Limit: 1, Window: time.Minute}
		b.admits(b.policy(config).Claim("key", 1))
		for _, config.Algorithm = range all {
			want(b, "a new algorithm starts afresh", b.take(b.policy(config).Claim("key", 1)).Allowed, config.Algorithm != b.algorithm)
		}
		b.admits(b.policy(engine.PolicyConfig{Limit: 1, Window: time.Hour, Algorithm: engine.GCRA{}}).Claim("key", 1))
		b.admits(b.policy(engine.PolicyConfig{Name: "other", Limit: 1, Window: time.Minute}).Claim("key", 1))
	})
}

func testQuotas(t *testing.T, open Open) {
	each(t, open, "an unlimited claim counts, and is never refused", windowed, func(b *bench) {
		limited := b.policy(engine.PolicyConfig{Limit: 2, Window: day, Ban: day}).Claim("key", 1)
		used := int64(12)
		if limited.Policy.Bursts() {
			used = 2 // a bucket counts until it is empty
		}
		unlimited := limited
		unlimited.SetUnlimited()
		want(b, "admitted under the limit", b.count(limited, 3), 2)
		want(b, "admitted during the ban", b.count(unlimited, 10), 10)
		b.Advance(sec)
		want(b, "used", b.inspect(unlimited).Used, used)
		unlimited.Key, unlimited.Cost, limited.Key = "other", 2*engine.MaxUnits, "other"
		b.admits(unlimited)
		b.admits(limited)
	})
	each(t, open, "spent units stay spent", all, func(b *bench) {
		claim := b.policy(engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
		want(b, "admitted under 5", b.count(claim, 9), 5)
		claim.SetQuota(10, 10)
		want(b, "admitted under 10", b.count(claim, 9), 5)
		claim.SetQuota(2, 2)
		want(b, "Remaining under 2", b.refuses(claim).Remaining, 0)
		claim.SetQuota(0, 0)
		want(b, "Never under 0", b.refuses(claim).Never, true)
		claim.SetQuota(11, 11)
		want(b, "admitted under 11", b.count(claim, 9), 1)
	})

	each(t, open, "a new rate holds at once", buckets, func(b *bench) {
		claim := b.policy(engine.PolicyConfig{Limit: 1, Window: time.Hour}).Claim("key", 1)
		b.admits(claim)
		b.Advance(30 * time.Minute)
		claim.SetQuota(3600, 1)
		want(b, "RetryAfter", b.refuses(claim).RetryAfter, 500*ms)
		b.Advance(500 * ms)
		b.admits(claim)
	})
}

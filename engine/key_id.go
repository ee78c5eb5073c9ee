package engine

import (
	"context"
	"crypto/sha256"
)

// KeyID stands for a key in one store. It can be shown where the key is a secret.
type KeyID [16]byte

// DigestOf returns a key's ID in Redis, and in any store that is no [Directory].
func DigestOf(key string) KeyID {
	sum := sha256.Sum256([]byte(key))
	return KeyID(sum[:len(KeyID{})])
}

// Directory is a [Store] that can list its bans, and find a key by its ID.
type Directory interface {
	IDOf(key string) KeyID

	// InspectID is Inspect for the key with an ID, in place of the claim's.
	InspectID(ctx context.Context, claim Claim, id KeyID) (Decision, error)

	// ResetID is Reset for the key with an ID.
	ResetID(ctx context.Context, policy *Policy, id KeyID) error

	// NameBan keeps a short name beside a ban that has just started, for Bans to show.
	NameBan(start BanStart, name string)

	// Bans yields the running bans under some policies, until yield returns false.
	// It does not hold requests up.
	Bans(ctx context.Context, policies []*Policy, yield func(RunningBan) bool) error
}

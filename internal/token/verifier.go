// Package token reads the claims of JSON Web Tokens that pass verification.
package token

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
	lru "github.com/hashicorp/golang-lru/v2"
)

const (
	// MaxSize is the longest token that is read, in bytes.
	MaxSize = 16 << 10

	// The cache holds this many tokens at most, and only those of a usual size.
	cacheSize     = 10_000
	maxCachedSize = 4 << 10
)

// Options configure a [Verifier]. With no Secret, PublicKey or KeySet it does
// not check signatures.
type Options struct {
	Secret    []byte
	PublicKey []byte // PEM
	KeySet    *KeySet

	Issuer    string
	Audiences []string // a token needs one of them
}

// Verifier checks tokens, and remembers the good ones.
type Verifier struct {
	parser    *jwt.Parser
	validator *jwt.Validator
	key       jwt.VerificationKey // nil with a key set, or without verification
	keySet    *KeySet
	cache     *lru.Cache[[sha256.Size]byte, verified]
}

type verified struct {
	claims  Claims
	expires time.Time // zero for never
	keys    *keys     // of the key set, when the token passed
}

// NewVerifier returns an error if the public key cannot be used.
func NewVerifier(options Options) (*Verifier, error) {
	v := &Verifier{keySet: options.KeySet}
	methods := []string{"RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"}
	switch {
	case options.Secret != nil:
		v.key, methods = options.Secret, []string{"HS256", "HS384", "HS512"}
	case options.PublicKey != nil:
		if v.key = parsePublicKey(options.PublicKey); v.key == nil {
			return nil, errors.New("public_key_file holds no RSA, ECDSA or Ed25519 public key: it must be PEM, starting with -----BEGIN PUBLIC KEY-----")
		}
	}
	checks := []jwt.ParserOption{jwt.WithValidMethods(methods), jwt.WithJSONNumber(), jwt.WithIssuer(options.Issuer), jwt.WithAudience(options.Audiences...)}
	v.parser, v.validator = jwt.NewParser(checks...), jwt.NewValidator(checks...)
	v.cache, _ = lru.New[[sha256.Size]byte, verified](cacheSize) // only a size below 1 fails
	return v, nil
}

func parsePublicKey(pem []byte) jwt.VerificationKey {
	if key, err := jwt.ParseRSAPublicKeyFromPEM(pem); err == nil {
		return key
	}
	if key, err := jwt.ParseECPublicKeyFromPEM(pem); err == nil {
		return key
	}
	if key, err := jwt.ParseEdPublicKeyFromPEM(pem); err == nil {
		return key
	}
	return nil
}

// Verify returns a token's claims, or nil if it is forged, expired or malformed.
func (v *Verifier) Verify(token string) Claims {
	if token == "" || len(token) > MaxSize {
		return nil
	}
	var current *keys
	if v.keySet != nil {
		current = v.keySet.current()
	}
	id := sha256.Sum256([]byte(token))
	if known, ok := v.cache.Get(id); ok && known.keys == current && (known.expires.IsZero() || time.Now().Before(known.expires)) {
		return known.claims
	}

	claims := jwt.MapClaims{}
	if v.parse(token, claims, current) != nil {
		return nil
	}
	if len(token) <= maxCachedSize {
		entry := verified{claims: Claims(claims), keys: current}
		if expires, _ := claims.GetExpirationTime(); expires != nil {
			entry.expires = expires.Time
		}
		v.cache.Add(id, entry)
	}
	return Claims(claims)
}

func (v *Verifier) parse(token string, claims jwt.MapClaims, current *keys) error {
	if v.key == nil && v.keySet == nil {
		if _, _, err := v.parser.ParseUnverified(token, claims); err != nil {
			return err
		}
		return v.validator.Validate(claims)
	}
	_, err := v.parser.ParseWithClaims(token, claims, func(t *jwt.Token) (any, error) {
		if v.keySet != nil {
			return v.keySet.candidates(current, t), nil
		}
		return v.key, nil
	})
	return err
}

// Claims are a token's claims. They are shared, and must not be changed.
type Claims map[string]any

// Get returns a claim, or nil. A name with dots is tried whole, and then as a
// path through nested objects.
func (c Claims) Get(name string) any {
	if value, found := c[name]; found {
		if number, ok := value.(json.Number); ok {
			return plain(number)
		}
		return value
	}
	for dot := strings.LastIndexByte(name, '.'); dot > 0; dot = strings.LastIndexByte(name[:dot], '.') {
		if nested, ok := c[name[:dot]].(map[string]any); ok {
			return Claims(nested).Get(name[dot+1:])
		}
	}
	return nil
}

// plain gives a number a type that expressions can compare. An integer that is
// too long stays text, because as a float two users' IDs could become one.
func plain(number json.Number) any {
	if integer, err := number.Int64(); err == nil {
		return integer
	}
	if float, err := number.Float64(); err == nil && strings.ContainsAny(string(number), ".eE") {
		return float
	}
	return string(number)
}

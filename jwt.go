package ratelimit

import (
	"cmp"
	"fmt"
	"net/url"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/field"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/token"
)

// JWT provides `{jwt.<claim>}` from a request's token. A token that is forged,
// expired or malformed has no claims, but is not refused: this module does not
// authenticate. Exactly one of the first four fields is required. Its strings
// take `{env.*}` and `{file.*}`.
type JWT struct {
	// The shared secret of HS256, HS384 or HS512.
	Secret string `json:"secret,omitempty"`

	// A PEM file with an RSA, ECDSA or Ed25519 public key, or its certificate.
	PublicKeyFile string `json:"public_key_file,omitempty"`

	// A JSON Web Key Set, which is fetched in the background.
	JWKSURL string `json:"jwks_url,omitempty"`

	// Do not check the signature, because an earlier handler has.
	Unverified bool `json:"unverified,omitempty"`

	// The `iss` that a token must have.
	Issuer string `json:"issuer,omitempty"`

	// A token's `aud` must hold one of these.
	Audience Strings `json:"audience,omitempty"`

	// Where the token is. Default: the bearer token of the Authorization header.
	From *TokenSource `json:"from,omitempty"`

	field    field.Field
	verifier *token.Verifier
}

// TokenSource is the part of a request that holds the token.
type TokenSource struct {
	// `header`, `cookie` or `query`.
	Source string `json:"source"`

	// The name of the header, the cookie or the parameter.
	Name string `json:"name"`
}

func (j *JWT) compile() (err error) {
	given := 0
	for _, set := range []bool{j.Secret != "", j.PublicKeyFile != "", j.JWKSURL != "", j.Unverified} {
		if set {
			given++
		}
	}
	if given != 1 {
		return syntax.Mistakef("jwt", "needs exactly one of secret, public_key_file, jwks_url and unverified, not %d", given)
	}
	if err := cmp.Or(
		placeholder.CheckSetting("secret", j.Secret), placeholder.CheckSetting("public_key_file", j.PublicKeyFile),
		placeholder.CheckSetting("jwks_url", j.JWKSURL), placeholder.CheckSetting("issuer", j.Issuer),
	); err != nil {
		return err
	}
	from := TokenSource{field.Header, "Authorization"}
	if j.From != nil {
		from = *j.From
	}
	if from.Source, err = syntax.Choose("from", from.Source, field.Header, field.Cookie, field.Query); err != nil {
		return err
	}
	if j.field, err = field.New(from.Source, from.Name); err != nil {
		return syntax.Mistakef("from", "%v", err)
	}
	return nil
}

// provision shares keys and cached tokens between handlers, and through reloads.
func (j *JWT) provision(ctx caddy.Context, app *App) (err error) {
	j.field.WarnIfDropped(ctx)
	var settings placeholder.Settings
	options := token.Options{Issuer: settings.Text("issuer", j.Issuer), PublicKey: settings.File("public_key_file", j.PublicKeyFile)}
	for _, audience := range j.Audience {
		options.Audiences = append(options.Audiences, settings.Text("audience", audience))
	}
	if j.Secret != "" {
		options.Secret = []byte(settings.Text("secret", j.Secret))
	}
	endpoint := settings.Text("jwks_url", j.JWKSURL)
	if err := settings.Err(); err != nil {
		return err
	}
	if endpoint != "" {
		if options.KeySet, err = shareKeySet(app, endpoint); err != nil {
			return err
		}
	}
	j.verifier, err = share(app, fmt.Sprint(settings.Digest()), func() (*token.Verifier, error) { return token.NewVerifier(options) }, nil)
	return err
}

func shareKeySet(app *App, endpoint string) (*token.KeySet, error) {
	parsed, err := url.Parse(endpoint)
	if err != nil || parsed.Host == "" || parsed.Scheme != "https" && parsed.Scheme != "http" {
		return nil, syntax.Mistakef("jwks_url", "is not a URL: write one such as https://id.example.com/keys")
	}
	keySet, _ := share(app, endpoint, func() (*token.KeySet, error) {
		return token.NewKeySet(endpoint, func(err error) {
			// The key set outlives this config, and with it the config's logger.
			log := caddy.Log().Named(moduleName).With(zap.String("host", parsed.Host))
			if err != nil {
				log.Error("the JWKS endpoint is down; the last good keys serve", zap.Error(err))
			} else {
				log.Info("the JWKS endpoint is back up")
			}
		}), nil
	}, (*token.KeySet).Stop)
	app.onStart = append(app.onStart, keySet.Start)
	return keySet, nil
}

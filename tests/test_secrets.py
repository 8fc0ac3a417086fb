"""Credentials reach no error, log or database file."""

from tenuto.redaction import is_secret_name

SECRET_NAMES = """
password DB_PASSWORD PGPASSWORD MYSQL_PWD SMTP_PASS api_key apiKey APIKEY X-Api-Key token HF_TOKEN
refreshToken secret client_secret AWS_SECRET_ACCESS_KEY SECRET_KEY_BASE dsn SENTRY_DSN Authorization
Cookie private_key credentials API_KEY_2 API_KEY_PROD auth
"""
ORDINARY_NAMES = """
PWD OLDPWD TOKENIZERS_PARALLELISM max_tokens token_limit next_page_token sort_key key author
SSH_AUTH_SOCK PASSWORD_FILE secretary passenger bypass keyboard tenant_id
"""


def test_a_credentials_name_is_known_in_any_spelling():
    assert [name for name in SECRET_NAMES.split() if not is_secret_name(name)] == []
    assert [name for name in ORDINARY_NAMES.split() if is_secret_name(name)] == []

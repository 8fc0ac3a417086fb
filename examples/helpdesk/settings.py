import os

DEBUG = True
SECRET_KEY = "only-for-this-example"
INSTALLED_APPS = ["examples.helpdesk"]
ROOT_URLCONF = "examples.helpdesk.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("HELPDESK_DATABASE", "helpdesk.db"),
        "OPTIONS": {"init_command": "PRAGMA secure_delete = ON", "transaction_mode": "IMMEDIATE"},
    }
}

DIGEST_CRON = os.environ.get("HELPDESK_DIGEST_CRON", "0 2 * * *")
